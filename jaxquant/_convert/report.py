"""What quantization does to each layer."""

import html
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.plan import analyse
from jaxquant._graph.model import Model
from jaxquant._graph.text import as_table
from jaxquant._tracing.functions import Function, arrays_of, as_input
from jaxquant._types.arguments import Rule, require_instance
from jaxquant._types.qarray import QArray
from jaxquant._types.stored import Stored

_HEADER = ("layer", "kind", "SNR, dB", "saturated", "bytes", "in float")


class Row(NamedTuple):
    name: str
    kind: str
    snr: float
    saturated: float
    nbytes: int
    in_float: bool


class Report(tuple[Row, ...], Stored):
    """A row per layer. It prints as a table, in a terminal and in a notebook.

    A row has the layer's `name` and `kind`; `snr`, the ratio in decibels of the float result's
    power to that of the error so far; `saturated`, the share of float results beyond the layer's
    codes; `nbytes`; and `in_float`, which says whether the layer runs in float.
    """

    def _to_fields(self) -> dict[str, Any]:
        return {"rows": [row._asdict() for row in self]}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        return cls(Row(**row) for row in fields["rows"])

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (*r[:2], f"{r.snr:.1f}", f"{r.saturated:.2%}", f"{r.nbytes:,}", "yes" * r.in_float)
            for r in self
        ]

    def __repr__(self) -> str:
        return as_table([_HEADER, *self._cells()], "<<>>><")

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        return f"<table><thead>{line('th', _HEADER)}</thead><tbody>{body}</tbody></table>"

    def plot(self) -> Any:
        """A matplotlib Figure of the ratios and the saturation. Float layers are orange."""
        figure, panels = importlib.import_module("matplotlib.pyplot").subplots(
            ncols=2, sharey=True, figsize=(9, 1 + 0.22 * len(self)), layout="constrained"
        )
        places, colours = range(len(self)), ["C1" if row.in_float else "C0" for row in self]
        panels[0].barh(places, np.clip([row.snr for row in self], -100, 100), color=colours)
        panels[1].barh(places, [100 * row.saturated for row in self], color=colours)
        panels[0].set_yticks(places, [row.name for row in self], parse_math=False)
        panels[0].set(xlabel="signal-to-noise ratio, dB", ylim=(len(self) - 0.5, -0.5))
        panels[1].set(xlabel="saturated values, %", xlim=(0, None))
        return figure


def report(fn: Function, model: Model, weights: Any, x: Any) -> Report:
    """Compares each layer of `model` with the same layer of `fn`, on the batch `x`.

    Args:
        fn: The float function.
        model: What `convert` made of it.
        weights: The float weights.
        x: Its input.
    """
    require_instance("model", model, Model)
    x = as_input("x", x)
    for leaf in jax.tree.leaves(x):
        Rule("x", "finite", np.isfinite).enforce(leaf)
        if leaf.size == 0:
            raise ValueError(f"x must not be empty, got shape {leaf.shape}")
    plan = analyse(fn, weights, x)
    ours = {(node.name, node.shape[1:]) for node in plan.nodes}
    if differing := ours ^ {(layer.name, layer.shape[1:]) for layer in model.layers}:
        names = ", ".join(sorted({name for name, _ in differing}))
        raise ValueError(
            f"model must be converted from fn for such an x, but they differ in {names}"
        )

    @jax.jit
    def measure(model: Model, arrays: Sequence[Any], x: Any) -> dict[str, Any]:
        reals = plan.run_in_float(plan.constants(arrays), x)
        found = model.intermediates(*plan.tensors(x).values())
        return {
            name: _compare(q, reals[name]) for name, q in found.items() if isinstance(q, QArray)
        }

    found = jax.device_get(measure(model, arrays_of(weights), x))
    kinds = {node.name: node.kind for node in plan.nodes}
    rows = []
    for layer in model.layers:
        if layer.name in found or layer.kind == "float":
            snr, saturated = map(float, found.get(layer.name, (np.nan, 0)))
            kind, in_float = kinds[layer.name], layer.kind == "float"
            rows.append(Row(layer.name, kind, snr, saturated, layer.nbytes, in_float))
    return Report(rows)


def _compare(q: QArray, reals: jax.Array) -> tuple[jax.Array, jax.Array]:
    noise = jnp.square(q.dequantize() - reals).mean()
    codes = jnp.round(reals / q.scale) + q.zero_point.astype(np.float32)
    return (
        jnp.where(noise == 0, np.inf, 10 * jnp.log10(jnp.square(reals).mean() / noise)),
        ((codes < q.qtype.qmin) | (codes > q.qtype.qmax)).mean(dtype=np.float32),
    )
