"""Rounds a function's matrices in the order of their use, each on the inputs that it then gets."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxquant._recipe.recipe import Recipe
from jaxquant._weights.calibration.observed import ObservedWeight
from jaxquant._weights.calibration.statistics import RowStatistics
from jaxquant._weights.calibration.stepping import Matrix, Run, start_runs
from jaxquant._weights.call import FlatCall
from jaxquant._weights.choices import Choice
from jaxquant._weights.packing import Leaves, assemble, leaves_of_codes, matrix_leaves
from jaxquant._weights.quantizers.gptq import quantize_with_compensation

# The statistics that are held at a time take at most so many bytes, or are those of one matrix.
_MAX_STATISTICS = 256 << 20


def pack_with_compensation(
    calls: list[FlatCall], choices: Mapping[int, Choice], progress: bool
) -> dict[Choice, Any]:
    """Rounds the matrices with GPTQ on these calls, and returns each choice's packed weights."""
    weights = {x: ObservedWeight(x.floats(), x.layout) for x in dict.fromkeys(choices.values())}
    runs = start_runs(calls, {index: weights[choice] for index, choice in choices.items()})
    of_weights = {weight: choice for choice, weight in weights.items()}

    def recipe_of(matrix: Matrix) -> Any:
        return of_weights[matrix[0]].recipes[matrix[0].layout.layer_of(matrix[1])]

    programs = dict.fromkeys(run.program for run in runs)
    reached = (matrix for program in programs for own in program.reached for matrix in own)
    pending = dict.fromkeys(filter(recipe_of, reached))
    # With None, tqdm shows its bar only on a terminal, and so fills no log.
    options = {"unit": " weights", "unit_scale": True, "disable": None if progress else True}
    with tqdm(desc="quantizing", total=sum(map(_size, pending)), **options) as bar:
        while pending:
            for matrix, statistics in _measure(runs, _next_group(runs, pending), pending).items():
                _round(matrix, statistics, of_weights[matrix[0]])
                del pending[matrix]
                bar.update(_size(matrix))
            for weight in weights.values():
                weight.forget_floats()
    return {x: assemble(x, functools.partial(_leaves, weight)) for x, weight in weights.items()}


def _size(matrix: Matrix) -> int:
    return math.prod(matrix[0].layout.sizes[1:])


def _places(run: Run, matrices: Iterable[Matrix]) -> list[int]:
    """Returns the sorted positions of the equations that multiply any of these matrices."""
    return sorted(place for matrix in matrices for place in run.program.places.get(matrix, ()))


def _next_group(runs: Sequence[Run], pending: Mapping[Matrix, None]) -> list[Matrix]:
    """Returns the matrices that are to be measured together next.

    Those are the first pending matrix, and the others that are used before its last use, as far as
    their statistics fit in `_MAX_STATISTICS`.
    """
    first = next(iter(pending))
    run = next(run for run in runs if first in run.program.places)
    places, group, size = _places(run, [first]), [first], first[0].layout.sizes[1] ** 2
    between = (x for own in run.program.reached[places[0] : places[-1] + 1] for x in own)
    for matrix in dict.fromkeys(x for x in between if x in pending and x != first):
        size += matrix[0].layout.sizes[1] ** 2
        if size * np.float32().nbytes > _MAX_STATISTICS:
            break
        group.append(matrix)
    return group


def _measure(
    runs: Sequence[Run], group: Sequence[Matrix], pending: Iterable[Matrix]
) -> dict[Matrix, RowStatistics]:
    """Returns the statistics of the rows that multiply each matrix of the group.

    Each run stops before its first pending matrix, since it must later pass that with the rounded
    values. A copy of it runs on to collect the rows.
    """
    statistics = {matrix: RowStatistics() for matrix in group}
    for run in runs:
        if not (places := _places(run, group)):
            continue
        run.run_to(_places(run, pending)[0])
        for weight, index in group:
            weight.rows[index] = []
        run.fork().run_to(places[-1] + 1)
        jax.effects_barrier()
        for weight, index in group:
            if found := weight.rows.pop(index):
                statistics[weight, index].add(np.concatenate(found))
    return statistics


def _round(matrix: Matrix, statistics: RowStatistics, choice: Choice) -> None:
    """Chooses the codes of a matrix with GPTQ, unless only rows of zeros have multiplied it."""
    weight, index = matrix
    if not math.isfinite(power := statistics.power):
        raise ValueError(
            f"on the batches, the rows that multiply {choice.name!r} must be finite, got NaN or "
            "infinity"
        )
    if power > 0:
        recipe = choice.recipes[weight.layout.layer_of(index)]
        codes = quantize_with_compensation(weight.original(index), statistics.hessian(), recipe)
        weight.codes[index] = jax.device_get(codes)


def _leaves(weight: ObservedWeight, layers: Sequence[int], recipe: Recipe) -> Leaves:
    """Packs the matrices of some layers. Those that no batch reached get their nearest codes."""
    each = [
        leaves_of_codes(weight.codes.pop(i), recipe)
        if i in weight.codes
        else matrix_leaves(weight.original(i), recipe)
        for i in range(weight.layout.sizes[0])
        if weight.layout.layer_of(i) in layers
    ]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
