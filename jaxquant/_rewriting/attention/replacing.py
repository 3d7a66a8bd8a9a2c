"""Replaces the equations of attention with a call of its primitive."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._rewriting.attention.layout import Layout, choose_layout
from jaxquant._rewriting.attention.matching import match_attention
from jaxquant._rewriting.attention.own_derivatives import opened
from jaxquant._rewriting.attention.sources import Source
from jaxquant._rewriting.attention.steps import folded
from jaxquant._rewriting.operands import Labelled, evaluated, leaves_of
from jaxquant._rewriting.program import Program, calling
from jaxquant._tracing.factors import aligned, joined, sizes
from jaxquant._tracing.program import Equation, Var
from jaxquant.ops._attention.primitive import FILL, attend
from jaxquant.ops.formats.quantized_cache import decoded

ATTENTION = "attention"


def replace_attention(program: Program) -> None:
    with opened(program):
        edits = {}
        for match in filter(None, map(match_attention, program.eqns)):
            if (layout := choose_layout(match)) and (last := match.result.var.source):
                compute = functools.partial(_compute, layout)
                edits[last] = [calling(ATTENTION, compute, _inputs_of(layout), match.result.var)]
        program.replace(edits)


def keys_and_values(eqn: Equation) -> list[Var]:
    """Returns the tensors from which an equation of attention reads its keys and its values."""
    return eqn.inputs[1:3] if eqn.name == ATTENTION else []


def _inputs_of(layout: Layout) -> list[Var]:
    sources = layout.keys, layout.values
    of_steps = (x for step in layout.match.steps if step.operand for x in leaves_of(step.operand))
    tensors = layout.query, *(source.tensor for source in sources), *of_steps
    indices = (i for source in sources for i in source.indices.values() if isinstance(i, Var))
    return [*(tensor.var for tensor in tensors), *indices]


def _choice(source: Source, arrays: Mapping[Var, Any]) -> Any:
    """Returns the flat index of a cache in its stack, whose axes are merged into one."""
    choice: Any = 0
    for factor in (x for x in joined(source.tensor.axes) if x in source.indices):
        index: Any = source.indices[factor]
        if isinstance(index, Var):
            index = jnp.clip(arrays[index].astype(np.int32), 0, factor.size - 1)
        choice = choice * factor.size + index
    return choice


def _compute(layout: Layout, *operands: Any) -> jax.Array:
    match, arrays = layout.match, dict(zip(_inputs_of(layout), operands, strict=True))

    def of_scores(tensor: Labelled) -> Any:
        array = jnp.asarray(decoded(arrays[tensor.var]))
        return layout.arranged(array, tensor, layout.groups(layout.positions))

    def cached(source: Source) -> Any:
        array, whole = arrays[source.tensor.var], (layout.key_axes[0], -1)
        return layout.arranged(array, source.tensor, layout.groups_of(source), whole)

    evaluate = functools.partial(evaluated, lay_out=of_scores)
    scoring, query = folded(match.steps, evaluate), decoded(arrays[layout.query.var])
    (result,) = attend(
        layout.arranged(query, layout.query, layout.groups(layout.depth), whole=[-1]),
        cached(layout.keys),
        cached(layout.values),
        # A row that is to be zeroed must not be NaN, which would spoil its gradient.
        scoring._replace(fill=max(scoring.fill, FILL)) if match.zeroes_hidden else scoring,
        key_axes=layout.key_axes,
        choices=(_choice(layout.keys, arrays), _choice(layout.values, arrays)),
        dtype=match.result.var.dtype,
        precision="highest" if match.is_precise else None,
    )
    if match.zeroes_hidden:
        visible = folded(match.steps[-1:], evaluate).mask
        result = jnp.where(visible.any(-1, keepdims=True), result, 0)
    groups = layout.groups(layout.width)
    result = jnp.broadcast_to(result, [math.prod(sizes(group)) for group in groups])
    result = result.reshape(sizes(joined(groups)))
    return aligned(result, joined(groups), layout.factors(match.result)).reshape(
        match.result.var.shape
    )
