"""Reshapes blocks into axes of their own, so that the primitives need only broadcast."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._runtime.primitive import Operation


def split_blocks(data: jax.Array, *parameters: jax.Array) -> list[jax.Array]:
    """The operands reshaped so that each size of a parameter is 1 or that of `data`."""
    operands = [data, *parameters]
    for axis in reversed(range(data.ndim)):
        size = data.shape[axis]
        counts = {p.shape[axis] for p in parameters if p.shape[axis] not in (1, size)}
        if counts:
            blocks = counts.pop() if len(counts) == 1 else math.lcm(*counts)
            operands = [_split_axis(operand, axis, size, blocks) for operand in operands]
    return operands


def _split_axis(operand: jax.Array, axis: int, size: Any, blocks: Any) -> jax.Array:
    count = operand.shape[axis]
    if count not in (1, size, blocks):
        operand, count = jnp.repeat(operand, blocks // count, axis), blocks
    split = (blocks, size // blocks) if count == size else (count, 1)
    return operand.reshape(*operand.shape[:axis], *split, *operand.shape[axis + 1 :])


def apply_by_block(
    operation: Operation, data: jax.Array, *parameters: jax.Array, **options: Any
) -> jax.Array:
    """Runs an elementwise `operation` whose parameters may be shared by blocks of `data`."""
    return operation(*split_blocks(data, *parameters), **options).reshape(data.shape)
