"""The formats of packed weights. Each file with a format registers its record in `FORMATS`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
