"""Reports what rounding the weights, and the rows that multiply them, does to each product."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._graph.text import TableOfRows
from jaxquant._types.stored import Stored
from jaxquant._weights.calibration.observed import ObservedWeight
from jaxquant._weights.calibration.stepping import start_runs
from jaxquant._weights.call import FlatCall, flatten_weights, is_traced
from jaxquant._weights.layout import Layout
from jaxquant._weights.views.of_weights import Packed, check_weights, decode
from jaxquant.ops._products.block_product import Multiplier, block_products
from jaxquant.ops.formats.mixed_stack import MixedStack
from jaxquant.ops.formats.packed import FORMATS, PackedWeights


class WeightRow(NamedTuple):
    name: str
    bits: float
    snr: float
    weight_snr: float
    row_snr: float
    nbytes: int
    layers: tuple[Any, ...] = ()


class WeightReport(TableOfRows, tuple[WeightRow, ...], Stored):
    """A tuple with a row for each packed weight. It prints as a table.

    A row has the weight's path as its `name`; the `bits` that each number takes, scales included;
    `snr`, the ratio in decibels of the power of its products to that of their error; `weight_snr`
    and `row_snr`, the same for the parts of that error that the weights and the rows cause; and
    `nbytes`. For a stack, `layers` has such a row for each layer, named as an override would.
    """

    _header = ("weight", "bits", "SNR, dB", "of weights", "of activations", "bytes", "worst layer")
    _alignments = "<>>>>><"

    def _to_fields(self) -> dict[str, Any]:
        return {"rows": [_as_dict(row) for row in self]}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        return cls(map(_from_dict, fields["rows"]))

    def _cells(self) -> list[tuple[str, ...]]:
        def worst(layers: Sequence[WeightRow]) -> str:
            index = min(range(len(layers)), key=lambda i: layers[i].snr, default=None)
            return "" if index is None else f"{index}, at {layers[index].snr:.1f} dB"

        return [
            (
                row.name,
                f"{row.bits:.2f}",
                *(f"{x:.1f}" for x in row[2:5]),
                f"{row.nbytes:,}",
                worst(row.layers),
            )
            for row in self
        ]


def _as_dict(row: WeightRow) -> dict[str, Any]:
    return row._asdict() | {"layers": list(map(_as_dict, row.layers))}


def _from_dict(fields: dict[str, Any]) -> WeightRow:
    return WeightRow(**fields)._replace(layers=tuple(map(_from_dict, fields["layers"])))


def report_weights(fn: Callable[..., Any], packed: Any, weights: Any, *args: Any) -> WeightReport:
    """Runs `fn` in float, and repeats each product on the packed weights with the same rows."""
    call = FlatCall.of(fn, weights, *args)
    compared = {i: _Comparison(call.names[i], call.leaves[i], x) for i, x in _pairs(packed, call)}
    (run,) = start_runs([call], {index: own.weight for index, own in compared.items()})
    of_weights = {own.weight: own for own in compared.values()}
    for place, matrices in enumerate(run.program.reached):
        if matrices:
            run.run_to(place)
            for weight, index in matrices:
                weight.rows[index] = []
            run.step()
            jax.effects_barrier()
        for weight, index in matrices:
            for rows in weight.rows.pop(index):
                of_weights[weight].add(index, rows)
            weight.forget_floats()
    return WeightReport(own.row() for own in compared.values())


def _pairs(packed: Any, call: FlatCall) -> list[tuple[int, Packed]]:
    """Returns each packed weight with its index, and checks that the floats match it."""
    names, leaves, _ = flatten_weights(packed)
    if names != call.names:
        different = sorted(set(names) ^ set(call.names))
        raise ValueError(
            f"the packed and the float weights must be one tree, but differ in {different}; "
            "report takes fn, the packed weights, the float ones and fn's other arguments"
        )
    pairs = [(index, leaf) for index, leaf in enumerate(leaves) if isinstance(leaf, Packed)]
    for index, leaf in pairs:
        check_weights(f"the weight {names[index]}", leaf)
        w, shape = call.leaves[index], decode.eval_shape(leaf).shape
        if not is_traced(w) or w.shape != shape:
            raise ValueError(
                f"the float weight {names[index]!r} must be an array of shape {shape}, got "
                f"{type(w).__name__} of shape {getattr(w, 'shape', ())}"
            )
    return pairs


class _Comparison:
    """Sums the power of one weight's products and of their errors, for each layer."""

    def __init__(self, name: str, w: Any, packed: Packed) -> None:
        self._name, self._packed = name, packed
        if isinstance(packed, MixedStack):
            first = next(part for part in packed.parts if isinstance(part, PackedWeights))
            layout = Layout.of(first).as_stack_of(len(packed.places))
        else:
            layout = Layout.of(packed)
        self.weight = ObservedWeight(w, layout)
        self._powers = np.zeros((layout.layers, 4))

    def _find(self, matrix: int) -> tuple[Any, int]:
        """Returns the part that holds a stored matrix, and the matrix's index in it."""
        layout, packed = self.weight.layout, self._packed
        if not isinstance(packed, MixedStack):
            return packed, matrix
        layer, per_layer = layout.layer_of(matrix), layout.matrices_per_layer
        shard = matrix // layout.matrices_per_shard
        count = packed.places.count(packed.places[layer])
        index = (shard * count + packed.positions[layer]) * per_layer + matrix % per_layer
        return packed.parts[packed.places[layer]], index

    def add(self, matrix: int, rows: np.ndarray | None) -> None:
        """Adds the powers of some rows' products, or with None those of the matrix itself."""
        part, index = self._find(matrix)
        floats = self.weight.original(matrix)
        on_host = jax.tree.map(np.asarray, part) if isinstance(part, PackedWeights) else None
        self._powers[self.weight.layout.layer_of(matrix)] += _powers(rows, floats, on_host, index)

    def row(self) -> WeightRow:
        layout = self.weight.layout
        unreached = self._powers.sum(1) == 0  # Such as a table that is only looked up.
        for matrix in range(layout.sizes[0]):
            if unreached[layout.layer_of(matrix)]:
                self.add(matrix, None)
        size, sizes = math.prod(layout.shape) // layout.layers, []
        for layer in range(layout.layers):
            part, _ = self._find(layer * layout.matrices_per_layer)
            count = decode.eval_shape(part).size if isinstance(part, PackedWeights) else part.size
            sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(part)) * size // count)
        layers = [
            _as_row(f"{self._name}/{i}".lstrip("/"), powers, nbytes, size)
            for i, (powers, nbytes) in enumerate(zip(self._powers, sizes, strict=True))
        ]
        row = _as_row(self._name, self._powers.sum(0), sum(sizes), size * layout.layers)
        return row._replace(layers=tuple(layers)) if len(layers) > 1 else row


def _as_row(name: str, powers: np.ndarray, nbytes: int, size: int) -> WeightRow:
    signal, *errors = powers
    with np.errstate(divide="ignore"):
        snr, of_weights, of_rows = (
            float(10 * np.log10(signal / x)) if x else math.inf for x in errors
        )
    return WeightRow(name, 8 * nbytes / size, snr, of_weights, of_rows, nbytes)


@jax.jit
@jax.default_matmul_precision("highest")
def _powers(rows: Any, floats: jax.Array, packed: Any, index: Any) -> jax.Array:
    """Returns the power of the exact products, of their whole error, and of its two parts."""

    def product(matrix: jax.Array) -> jax.Array:
        return matrix if rows is None else rows @ matrix

    exact = of_weights = found = product(floats)
    if packed is not None:
        as_matrices: Any = FORMATS[packed.format].as_matrices
        matrices = as_matrices(packed)
        of_weights = found = product(matrices.decode(index))
        if rows is not None:
            (found,) = block_products(rows, [Multiplier(matrices, index)], np.float32)
    parts = exact, found - exact, of_weights - exact, found - of_weights
    return jnp.stack([jnp.square(part).sum() for part in parts])
