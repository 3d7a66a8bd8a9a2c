"""Serves the paths of modules that earlier pickles name. Today's pickles name only `rebuild`."""

import sys
import types

import numpy as np

from jaxquant import ops
from jaxquant._convert.reporting import Report, Row
from jaxquant._graph.layer import Layer
from jaxquant._graph.model import Model
from jaxquant._recipe.recipe import Recipe


class _Row(Row):
    """Release 0.2.0 pickled `channel_snr` as an attribute beside the tuple."""

    channel_snr = np.nan


_MODULES: dict[str, dict[str, type]] = {
    "jaxquant._model": {},
    "jaxquant._model.layer": {"Layer": Layer},
    "jaxquant._model.model": {"Model": Model},
    "jaxquant._model.recipe": {"Recipe": Recipe},
    "jaxquant._model.report": {"Report": Report, "Row": Row},
    "jaxquant._convert.report": {"Row": _Row},
    "jaxquant.ops._lstm": {"QLSTM": ops.QLSTM},
    "jaxquant.ops._packing": {"PackedWeights": ops.PackedWeights},
}
for _path, _types in _MODULES.items():
    sys.modules[_path] = types.ModuleType(_path)
    vars(sys.modules[_path]).update(_types, __path__=[])
