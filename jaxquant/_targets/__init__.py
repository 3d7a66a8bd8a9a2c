"""The runtimes whose integers a Model can compute. Each file registers one record in `TARGETS`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
