"""Calls the CUDA kernels whose operands differ from those of their primitives."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._runtime.backend import CUDA
from jaxquant._runtime.primitive import as_attributes
from jaxquant._runtime.sharding import vary_alike
from jaxquant._types.qparams import Shape


def call_kernel(
    target: str, results: list[tuple[Shape, Any]], *operands: Any, **options: Any
) -> Any:
    """Calls a CUDA kernel, and returns a list of arrays with the shapes and dtypes in `results`."""
    given = vary_alike([jnp.asarray(operand) for operand in operands])
    like = jax.typeof(given[0])
    described = [
        like.update(
            shape=shape,
            dtype=jnp.dtype(dtype),
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P()),
        )
        for shape, dtype in results
    ]
    return jax.ffi.ffi_call(f"jaxquant_{target}_v1", described)(*given, **as_attributes(options))


def count_multiprocessors() -> int:
    return jax.local_devices(backend=CUDA)[0].core_count
