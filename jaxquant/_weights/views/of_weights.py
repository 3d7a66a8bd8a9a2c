"""Makes the view of packed weights, and turns a tree of them back into floats."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant._runtime.sharding import on_automatic_mesh
from jaxquant._tracing.functions import path_name
from jaxquant._types.stored import is_stored
from jaxquant._weights.views.base import decode_if_view
from jaxquant._weights.views.matrices import PackedStack
from jaxquant._weights.views.mixed import MixedView
from jaxquant._weights.views.packed import PackedView
from jaxquant.ops._products.float_rows import ROW_TYPE
from jaxquant.ops._products.layer import max_depth
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import (
    FORMATS,
    SHARD,
    STACK,
    PackedWeights,
    arrangement_of,
    check_packed,
    sizes_of,
    stack_of,
)
from jaxquant.ops.formats.quantized_cache import QuantizedCache, check_cache, decoded

Packed = PackedWeights | MixedStack


def check_weights(name: str, w: Packed) -> None:
    """Refuses packed weights whose arrays no longer fit together, as after a wrong slice."""
    for part in w.parts if isinstance(w, MixedStack) else [w]:
        if isinstance(part, PackedWeights):
            check_packed(name, part)
    if not isinstance(w, MixedStack):
        return
    for place, part in enumerate(w.parts):
        shape = (*stack_of(part), *part.shape) if isinstance(part, PackedWeights) else part.shape
        if len(shape) < 3 or shape[0] != w.places.count(place):
            raise ValueError(
                f"{name} has layers of several types, so it can be scanned or indexed only inside "
                "jaxquant.dynamic. Put that around the function that holds the scan, or use "
                "jaxquant.unstack_weights."
            )


def view_of(w: Packed) -> Any:
    """Returns a view of `w`, or floats if no kernel takes it, as when int32 sums could overflow."""
    if isinstance(w, MixedStack):
        parts = tuple(view_of(x) if isinstance(x, PackedWeights) else x for x in w.parts)
        return MixedView(parts, np.array(w.places), np.array(w.positions), parts[0].shape[1:])
    arrangement, as_matrices = arrangement_of(w), FORMATS[w.format].as_matrices
    depth = w.block_size or sizes_of(arrangement or ())[1]
    if not (arrangement and as_matrices) or depth > max_depth(ROW_TYPE, w.qtype):
        return w.unpack().dequantize()
    stack = stack_of(w)
    if (shards := math.prod(size for role, size in arrangement if role == SHARD)) == 1:
        matrices = as_matrices(w)
    else:

        def by_shard(w: PackedWeights) -> Any:
            split = jax.tree.map(lambda x: x.reshape(*stack, shards, -1, *x.shape[-3:]), w)
            return jax.vmap(as_matrices, len(stack))(split)

        spec = jax.typeof(w.values).sharding.spec
        matrices = on_automatic_mesh(by_shard, jax.sharding.PartitionSpec(spec[len(stack)]), w)
    factors = (*((STACK, size) for size in stack), *arrangement)
    return PackedView.of(PackedStack(matrices), factors, (*stack, *w.shape), w.float_dtype)


@jax.jit
def decode(w: Packed) -> jax.Array:
    return decode_if_view(view_of(w))


def dequantize_weights(tree: Any) -> Any:
    """Returns `tree` with its packed weights and caches as floats of their original type.

    Example:
        >>> small = quantize_weights(lambda w, x: x @ w, 127 * jnp.eye(2), jnp.ones(2))
        >>> dequantize_weights({"w": small})["w"].tolist()
        [[127.0, 0.0], [0.0, 127.0]]
    """

    def as_floats(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, QuantizedCache):
            check_cache(f"the cache {path_name(path)}", leaf)
        if not isinstance(leaf, Packed):
            return decoded(leaf)
        check_weights(f"the weight {path_name(path)}", leaf)
        return decode(leaf)

    return jax.tree.map_with_path(as_floats, tree, is_leaf=is_stored)
