"""Loads the native extension, and keeps the choice of back end."""

import contextlib
import functools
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
CUDA = "cuda"
JNP = "jnp"
PLAN_TARGET = "jaxquant_plan_v1"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _registration_error(native: ModuleType) -> Exception | None:
    """Returns the error that jaxlib raises on registering the handlers, or None if it takes them.

    JAX holds registrations back until the CPU back end starts, which then fails if XLA refuses
    one. No header says which old versions of the FFI XLA accepts. So the handlers are first tried
    under other names, through an undocumented function of jaxlib that registers at once.
    """
    handlers = native.targets("cpu") | {PLAN_TARGET: native.plan_target()}
    try:
        register = importlib.import_module("jaxlib._jax").register_custom_call_target
        for target, handler in handlers.items():
            register(f"{target}_probe", handler, "cpu", api_version=1)
    except Exception as error:  # Without that function, too, registering is not known to be safe.
        return error
    return None


def _load_extension() -> ModuleType | None:
    """Imports the extension and registers its handlers, or warns why it cannot be used."""
    advice = "Reinstall jaxquant with a C++17 compiler at hand (in a checkout: pip install -e .)"
    try:
        native = importlib.import_module("jaxquant._native")
    except ImportError as error:
        problem = f"could not be loaded ({error})"
    else:
        if native.version != __version__:
            problem = f"belong to version {native.version}, not {__version__}"
        elif _release(native.jaxlib_version) > _release(jaxlib.version.__version__):
            problem = f"need jaxlib {native.jaxlib_version}, not {jaxlib.version.__version__}"
            advice = f"Upgrade with: pip install 'jax>={native.jaxlib_version}'"
        elif failure := _registration_error(native):
            problem = f"cannot be registered with jaxlib {jaxlib.version.__version__} ({failure})"
            advice = (
                f"Upgrade jaxquant, or go back with: pip install 'jax=={native.jaxlib_version}'"
            )
        else:
            for platform, xla_name in (("cpu", "cpu"), (CUDA, "CUDA")):
                for target, handler in native.targets(platform).items():
                    jax.ffi.register_ffi_target(target, handler, platform=xla_name)
            jax.ffi.register_ffi_target(PLAN_TARGET, native.plan_target(), platform="cpu")
            return native
    warnings.warn(
        f"jaxquant's native kernels {problem}, so it will use its slower jnp path, which gives "
        f"the same results. {advice}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


extension = _load_extension()
cpu_targets = list(extension.targets("cpu") if extension else ())
cuda_targets = set(extension.targets(CUDA) if extension else ())


def custom_calls() -> tuple[str, ...]:
    """Returns the names of the custom calls that `jax.export` must be told to allow."""
    return tuple(sorted({*cpu_targets, *cuda_targets}))


def backends() -> tuple[str, ...]:
    """The back ends usable on this machine, best first and "jnp" last."""
    return (CUDA, *_cpu_backends()) if _gpus() and has_cuda_primitives() else _cpu_backends()


def _cpu_backends() -> tuple[str, ...]:
    return (*(extension.call_counts() if extension else ()), JNP)


def _gpus() -> list[int]:
    """Returns CUDA's numbers for the GPUs of this process, if the build has any CUDA kernels."""
    try:
        gpus = jax.local_devices(backend=CUDA) if cuda_targets else []
    except RuntimeError:
        return []
    return [gpu.local_hardware_id for gpu in gpus]


@functools.cache
def has_cuda_primitives() -> bool:
    """Whether the build has CUDA kernels for the primitives, and no GPU here refuses them."""
    return bool(extension and cuda_targets and all(map(extension.gpu_runs_primitives, _gpus())))


@functools.cache
def has_cuda_products() -> bool:
    """Whether there are GPUs, and all can run the CUDA products, which need Ampere or later."""
    return bool(extension and _gpus() and all(map(extension.gpu_runs_products, _gpus())))


def _as_backend(argument: str, name: str, choices: tuple[str, ...]) -> str:
    return as_choice(f"on this machine, {argument}", name, (*choices, AUTO))


# Part of jit's cache key, so that a change of back end traces again. Looking for a GPU would start
# JAX's back ends, which a program may yet want to configure.
_requested = jax.make_user_context(
    _as_backend(
        "JAXQUANT_BACKEND",
        os.environ.get("JAXQUANT_BACKEND") or AUTO,
        (CUDA, *_cpu_backends()) if cuda_targets else _cpu_backends(),
    )
)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's calls use the named back end.

    It overrides the environment variable JAXQUANT_BACKEND, and jitted functions follow it.

    Args:
        name: One of `backends()`, or "auto" for the best.
    """
    return _requested(_as_backend("the back end's name", name, backends()))


def requested() -> str:
    """The back end asked for. "auto" is resolved only when a compiled call runs."""
    return _requested.value if extension else JNP
