"""Serves the module paths that pickles of the first release name. Nothing else may import this."""

import sys

from jaxquant._convert import recipe, report
from jaxquant._graph import layer, model

for _module in (layer, model, recipe, report):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
