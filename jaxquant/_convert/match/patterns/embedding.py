"""This module matches embeddings, which look up the rows of a constant table by their ids."""

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from jaxquant._convert.match.builder import Nodes, laid_out, plain_layout
from jaxquant._convert.match.patterns import plain
from jaxquant._convert.match.patterns.epilogue import Epilogue
from jaxquant._convert.nodes import Read
from jaxquant._tracing.deriving import derive
from jaxquant._tracing.primitives import long_axes
from jaxquant._tracing.probing import known_number
from jaxquant._tracing.program import Equation, Var


def _ids(eqn: Equation) -> tuple[Var, int] | None:
    """Returns a row lookup's ids, whose last axis has size 1, and the table axis they index."""
    table, indices = eqn.inputs
    axes, sizes = eqn.params["dimension_numbers"].start_index_map, eqn.params["slice_sizes"]
    columns = [indices]
    if len(axes) > 1 and indices.source is not None and indices.source.name == "concatenate":
        columns = indices.source.inputs
    if len(columns) != len(axes) or any(x.shape[-1] != 1 for x in columns):
        return None
    varying = [(x, axis) for x, axis in zip(columns, axes, strict=True) if x.varies]
    if len(varying) != 1 or any(known_number(x) != 0 for x in columns if not x.varies):
        return None
    row_shape = tuple(1 if axis == varying[0][1] else size for axis, size in enumerate(table.shape))
    return varying[0] if tuple(sizes) == row_shape else None


def embedding(nodes: Nodes, eqn: Equation) -> bool:
    if eqn.name != "gather" or eqn.inputs[0].varies or not eqn.output.is_float:
        return False
    dims, table = eqn.params["dimension_numbers"], eqn.inputs[0]
    if dims.operand_batching_dims or (found := _ids(eqn)) is None:
        return False
    ids, axis = found
    rows, fills = table.shape[axis], eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
    if fills and ids.dtype.kind == "i":  # An id outside the table reads an extra row.
        ids = derive(lambda x: jnp.where(x < 0, rows, x.astype(np.int32)), ids)
    ids = plain.whole(nodes, ids, derived_from=found[0])

    id_axes = [i for i in range(len(eqn.output.shape)) if i not in dims.offset_dims]
    columns = tuple(other for other in range(len(table.shape)) if other != axis)
    layout = [(), *((id_axes[a],) for a in long_axes(ids)), tuple(dims.offset_dims)]
    epilogue = Epilogue(nodes, eqn.output, layout)
    epilogue.take_affine(epilogue.next_equation())
    node = epilogue.give("embedding", [nodes.arrange(ids, plain_layout(long_axes(ids)))])

    def constants(read: Read) -> dict[str, jnp.ndarray]:
        w = laid_out(read(table), [(axis,), columns], table)
        if fills:  # JAX fills with NaN by default, which no code can represent.
            fill = np.nan_to_num(np.float32(eqn.params["fill_value"] or 0))
            w = jnp.pad(w, ((0, 1), (0, 0)), constant_values=fill)
        return {"table": epilogue.folded_into(w, read)}

    node.constants = constants
    return True
