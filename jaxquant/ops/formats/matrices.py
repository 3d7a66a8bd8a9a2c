"""Matrices, which are packed weights as the kernel of float rows reads them."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.ops.formats.code_lines import PANEL_COLUMNS, Coding, from_lines
from jaxquant.ops.formats.packed import PackedWeights, arrangement_of, sizes_of
from jaxquant.ops.formats.parameter_lines import Parameters, block_shape, read_parameters


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """A stack of packed matrices, whose stack axes are joined into the first axis of each leaf."""

    values: jax.Array  # (matrices, panels, lines, LINE)
    scale: jax.Array  # (matrices, panels, lines of parameters, PANEL_COLUMNS)
    zero_point: jax.Array | None  # the shape of `scale`
    order: jax.Array | None  # (matrices, 1, 1, depth): which depth is stored in each place
    coding: Coding = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @property
    def form(self) -> Hashable:
        """Returns a key that is equal for matrices that read quantized rows alike."""
        blocks = block_shape(self.values, self.scale, self.coding)
        return self.coding, self.depth, self.values.shape[-2], blocks, self.order is None

    def decode(self, choice: Any) -> jax.Array:
        """Dequantizes the chosen matrices, to the shape (*choice.shape, depth, columns)."""
        leaves = (self.values, self.scale, self.zero_point)
        chosen = jax.tree.map(lambda leaf: jnp.asarray(leaf)[choice], leaves)
        reals = to_reals(*chosen, coding=self.coding)[..., : self.depth, : self.columns]
        if self.order is None:
            return reals
        return jnp.take_along_axis(reals, self._places(choice)[..., None], -2, mode="clip")

    def decode_columns(self, choice: Any, columns: jax.Array) -> jax.Array:
        """Dequantizes `columns` of one matrix to (len(columns), depth), and reads no others."""
        panels, places = columns // PANEL_COLUMNS, columns % PANEL_COLUMNS

        def pick(leaf: Any) -> jax.Array:
            by_column = jnp.reshape(leaf, (*leaf.shape[:-1], PANEL_COLUMNS, -1))
            return by_column[choice, panels, :, places][:, None]

        chosen = jax.tree.map(pick, (self.values, self.scale, self.zero_point))
        reals = to_reals(*chosen, coding=self.coding)[:, : self.depth, 0]
        return reals if self.order is None else reals[:, self._places(choice)]

    def _places(self, choice: Any) -> jax.Array:
        """Returns where each depth of the chosen matrices is stored."""
        return jnp.argsort(jnp.asarray(self.order)[choice, 0, 0])


def as_matrices(w: PackedWeights, coding: Coding, *parameters: Any) -> Matrices:
    """Returns `w` as Matrices, given its scale and zero point in panels, and its order."""
    values, scale, zero_point, order = jax.tree.map(
        lambda x: jnp.reshape(x, (-1, *x.shape[-3:])), (w.values, *parameters)
    )
    _, depth, columns = sizes_of(arrangement_of(w) or ())
    return Matrices(values, scale, zero_point, order, coding, depth, columns)


def decode_blocks(
    values: Any, scale: Any, zero_point: Any, coding: Coding
) -> tuple[Any, Parameters]:
    """Returns the integers that the scales multiply, and the parameters in float32.

    The integers have the shape (..., blocks, depth of a block, columns), with all padding.
    """
    *lead, _, columns = (codes := from_lines(values, coding, jnp)).shape
    codes = jnp.asarray(coding.table, np.int8)[codes] if coding.table else codes
    codes = codes.reshape(*lead, *block_shape(values, scale, coding), columns).astype(np.int16)
    parameters = read_parameters(values, scale, zero_point, coding).in_float32()
    if parameters.zero_point is not None:
        codes -= parameters.zero_point[..., None, :].astype(np.int16)
    return codes, parameters


def to_reals(values: Any, scale: Any, zero_point: Any, *, coding: Coding) -> Any:
    """Dequantizes panels to float32 with their padding, as (..., depth, columns)."""
    codes, parameters = decode_blocks(values, scale, zero_point, coding)
    reals = codes.astype(np.float32) * parameters.scale[..., None, :]
    if coding.has_offsets:  # The product is exact, so XLA may fuse it with this sum.
        reals += parameters.offset[..., None, :]
    *lead, blocks, size, columns = reals.shape
    return reals.reshape(*lead, blocks * size, columns)
