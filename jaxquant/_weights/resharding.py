"""`shard_weights`, which splits weights that are already packed among the devices of a mesh."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._runtime.sharding import axis_names
from jaxquant._tracing.functions import path_name
from jaxquant._types.arguments import is_concrete, require_instance
from jaxquant._types.stored import is_stored
from jaxquant._weights.views.of_weights import Packed, check_weights
from jaxquant.ops.formats.code_lines import BLOCK_MULTIPLE, OCTET, PANEL_COLUMNS
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import COLUMN, DEPTH, SHARD, STACK, PackedWeights, stack_of
from jaxquant.ops.formats.parameter_lines import NESTED_DTYPE, SUPERBLOCK


def shard_weights(tree: Any, shardings: Any) -> Any:
    """Puts a tree on a mesh, in place of `jax.device_put`, which cannot split packed weights.

    Each device gets whole matrices of its own, with the same values, and runs the kernel on them.

    Args:
        tree: Arrays and packed weights, such as those of a loaded checkpoint.
        shardings: A NamedSharding, or a tree of them that is a prefix of `tree`. It is about the
            axes of the floats that packed weights stand for. No shard's edge may cut a block.
    """

    def place_all(path: Any, sharding: Any, part: Any) -> Any:
        require_instance("each of the shardings", sharding, NamedSharding)
        return jax.tree.map_with_path(
            lambda rest, w: _place(f"the weight {path_name(path + rest)!r}", w, sharding),
            part,
            is_leaf=is_stored,
        )

    return jax.tree.map_with_path(place_all, shardings, tree)


def _place(name: str, w: Any, sharding: NamedSharding) -> Any:
    if not isinstance(w, Packed):
        return jax.device_put(w, sharding)
    check_weights(name, w)
    mesh = sharding.mesh
    splits = [
        [axis for axis in axis_names(entry) if mesh.shape[axis] > 1] for entry in sharding.spec
    ]
    if not any(splits):
        return jax.device_put(w, NamedSharding(mesh, PartitionSpec()))
    if isinstance(w, MixedStack):
        if splits[0]:
            raise ValueError(
                f"{name} has layers of several types, so its first axis cannot be sharded, got "
                f"{sharding.spec}"
            )
        return w._replace(parts=tuple(_place(name, part, sharding) for part in w.parts))
    split = _split(name, w, [[mesh.shape[axis] for axis in own] for own in splits])
    return jax.device_put(
        split, NamedSharding(mesh, PartitionSpec(tuple(axis for own in splits for axis in own)))
    )


def _roles_of(name: str, w: PackedWeights) -> list[str]:
    """Returns the role of each axis, the stack's included, and refuses what cannot be split."""
    rest, roles = list(w.arrangement or ()), [STACK] * len(stack_of(w))
    for size in w.shape:
        roles.append(
            rest.pop(0)[0] if rest and rest[0][1] == size else STACK if size == 1 else SHARD
        )
    if (
        SHARD in roles
        or not roles.count(DEPTH) == roles.count(COLUMN) == 1
        or not all(map(is_concrete, jax.tree.leaves(w)))
    ):
        raise ValueError(
            f"{name} must be concrete matrices in blocks that are not sharded yet, got {w}; "
            "shard the floats before you pack them"
        )
    return roles


def _split(name: str, w: Any, counts: list[list[int]]) -> PackedWeights:
    """Cuts each axis into shards. For each, `counts` has the sizes of its mesh axes."""
    shape, roles = (*stack_of(w), *w.shape), _roles_of(name, w)
    counts = counts + [[]] * (len(shape) - len(counts))
    shards = list(map(math.prod, counts))
    if len(shards) > len(shape) or any(size % n for size, n in zip(shape, shards, strict=True)):
        raise ValueError(
            f"{name} has the shape {shape}, which cannot be cut into {tuple(shards)} shards"
        )
    depth, columns = roles.index(DEPTH), roles.index(COLUMN)
    if shards[depth] > 1:
        _check_depth(name, w, shape[depth] // shards[depth])
    stack = [axis for axis, role in enumerate(roles) if role == STACK]

    def in_shards(by_column: np.ndarray) -> np.ndarray:
        """Takes (matrices, lines, columns, bytes) to (shards * matrices, lines, columns, bytes)."""
        sizes = [*(shape[axis] for axis in stack), *by_column.shape[1:3]]
        axes = [*stack, depth, columns]
        pairs = [
            n
            for axis, size in zip(axes, sizes, strict=True)
            for n in (shards[axis], size // shards[axis])
        ]
        outer = [2 * axes.index(axis) for axis in range(len(axes))]
        cut = by_column.reshape(*pairs, -1).transpose(*outer, *range(1, len(pairs), 2), len(pairs))
        return cut.reshape(-1, *cut.shape[-3:])

    def split_panels(leaf: Any, is_codes: bool) -> np.ndarray:
        *_, panels, lines, width = leaf.shape
        apart = np.asarray(leaf).reshape(-1, panels, lines, PANEL_COLUMNS, width // PANEL_COLUMNS)
        by_column = apart.swapaxes(1, 2).reshape(len(apart), lines, -1, apart.shape[-1])[
            :, :, : shape[columns]
        ]
        if not (is_codes or w.block_size):
            by_column = np.tile(by_column, (1, shards[depth], 1, 1))
        cut = in_shards(by_column)
        padded = np.pad(cut, [(0, 0), (0, 0), (0, -cut.shape[2] % PANEL_COLUMNS), (0, 0)])
        return padded.reshape(*cut.shape[:2], -1, width).swapaxes(1, 2)

    leaves = jax.tree.map(
        lambda leaf: split_panels(leaf, False), {"scale": w.scale, "zero_point": w.zero_point}
    )
    if getattr(w, "order", None) is not None:
        spread = np.asarray(w.order).reshape(-1, 1, 1, shape[depth]).repeat(shards[columns], 2)
        leaves["order"] = in_shards(spread)
    arrangement = tuple(
        factor
        for role, size, own in zip(roles, shape, counts, strict=True)
        for factor in (*((SHARD, n) for n in own), (role, size // math.prod(own)))
        if factor != (STACK, 1)
    )
    values = split_panels(w.values, True)
    return w._replace(
        values=values, **leaves, shape=shape, arrangement=arrangement, groups=len(values)
    )


def _check_depth(name: str, w: Any, size: int) -> None:
    """Checks that the contracted axis can be cut into shards of this size."""
    if getattr(w, "order", None) is not None:
        raise ValueError(
            f"the groups of {name} are reordered (g_idx), so its contracted axis cannot be sharded"
        )
    block = max(w.block_size, BLOCK_MULTIPLE) if w.block_size else 2 * OCTET
    block = SUPERBLOCK if w.scale.dtype == NESTED_DTYPE else block
    if size % block:
        raise ValueError(
            f"each shard of {name} must have a multiple of {block} along its contracted axis, got "
            f"{size}"
        )
