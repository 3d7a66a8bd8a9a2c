"""Loads the native extension, and keeps the choice of back end."""

import contextlib
import importlib
import os
import re
import warnings
from types import ModuleType

import jax
import jaxlib.version

from jaxquant._types.arguments import as_choice
from jaxquant._version import __version__

AUTO = "auto"
JNP = "jnp"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _load_extension() -> ModuleType | None:
    cure = "Reinstall jaxquant with a C++17 compiler at hand (in a checkout: pip install -e .)"
    try:
        native = importlib.import_module("jaxquant._native")
    except ImportError as error:
        problem = f"could not be loaded ({error})"
    else:
        if native.version != __version__:
            problem = f"belong to version {native.version}, not {__version__}"
        elif _release(native.jaxlib_version) > _release(jaxlib.version.__version__):
            # Registering these handlers would break XLA's whole CPU back end.
            problem = f"need jaxlib {native.jaxlib_version}, not {jaxlib.version.__version__}"
            cure = f"Upgrade with: pip install 'jax>={native.jaxlib_version}'"
        else:
            for target, handler in native.targets().items():
                jax.ffi.register_ffi_target(target, handler, platform="cpu")
            return native
    warnings.warn(
        f"jaxquant's native kernels {problem}, so it will use its slower jnp path, which gives "
        f"the same results. {cure}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


extension = _load_extension()


def backends() -> tuple[str, ...]:
    """The back ends usable on this machine, best first and "jnp" last."""
    return (*(extension.call_counts() if extension else ()), JNP)


def _as_backend(argument: str, name: str) -> str:
    return as_choice(f"on this machine, {argument}", name, (*backends(), AUTO))


# Part of jit's cache key, so that a change of back end traces again.
_requested = jax.make_user_context(
    _as_backend("JAXQUANT_BACKEND", os.environ.get("JAXQUANT_BACKEND") or AUTO)
)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's calls use the named back end.

    It overrides the environment variable JAXQUANT_BACKEND, and jitted functions follow it.

    Args:
        name: One of `backends()`, or "auto" for the best.
    """
    return _requested(_as_backend("the back end's name", name))


def requested() -> str:
    """The back end asked for. "auto" is resolved only when a compiled call runs."""
    return _requested.value if extension else JNP
