"""Builds limit.cc for this processor, and offers it as a contender."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from benchmarks.timing import jitted


@functools.cache
def _register() -> None:
    here = Path(__file__).parent
    native = here.parent / "native"
    runtime = [native / f"runtime/{name}.cc" for name in ("executor", "recruiting", "team")]
    sources = [here / "limit.cc", *runtime]
    flags = f"-std=c++17 -O3 -march=native -w -shared -fPIC -I{native}".split(maxsplit=6)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limit.so"
        command = ["c++", *flags, "-I", jax.ffi.include_dir(), *sources, "-o", library]
        subprocess.run(list(map(str, command)), check=True)
        jax.ffi.register_ffi_target("limit", jax.ffi.pycapsule(ctypes.CDLL(library).limit))


def limit(x: np.ndarray, dtype: DTypeLike) -> Callable[[], Any]:
    _register()
    return jitted(jax.ffi.ffi_call("limit", jax.ShapeDtypeStruct(x.shape, dtype)), x)
