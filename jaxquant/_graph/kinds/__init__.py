"""Every kind of layer, by name. Each file in this folder lists its own in `KINDS`."""

import importlib
import pkgutil

from jaxquant._graph.kind import Kind

KINDS: dict[str, Kind] = {
    kind.name: kind
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for kind in importlib.import_module(module.name).KINDS
}
