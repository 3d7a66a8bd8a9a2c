"""Times contenders in turns, so that they all meet the same state of the machine."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxquant as jq
from jaxquant._runtime.backend import AUTO, CUDA, requested

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BACKEND = jq.backends()[0] if requested() == AUTO else requested()
OURS, LIMIT, FLOAT = "jaxquant", "limit", "XLA float32"
EMPTY, FLOAT_FILE = "an empty jitted call", "LiteRT float32"
IN_MODEL, _REPEATS = "jaxquant, in a model", 16
_TURN_SECONDS, _LONG_SECONDS = 0.03, 1.0
# The peers' threads spin after a call, and would take cores from the next contender.
_SETTLE_SECONDS = 0.06

Contenders = dict[str, Callable[[], Any]]


class Row(NamedTuple):
    group: str
    case: str
    contenders: Callable[[], Contenders]  # deferred, so that one row's arrays live at a time
    checks_results: bool = True
    tolerance: int = 0  # steps by which a peer with another rounding may differ
    limit: Callable[[], float] | None = None  # in microseconds, where it is not a contender
    calls: int = 1  # that each run of a contender makes
    figures: Callable[[], dict[str, str]] = dict  # further columns, which are no times


class Result(NamedTuple):
    row: Row
    microseconds: dict[str, float]
    inexact: set[str]  # contenders whose result differs from ours
    figures: dict[str, str]


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A contender whose arguments are traced and already on the device."""
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    if isinstance(jax.block_until_ready(compiled(*placed)), jax.Array):
        return lambda: compiled(*placed).block_until_ready()
    return lambda: jax.block_until_ready(compiled(*placed))


def empty_call() -> Callable[[], Any]:
    """The contender EMPTY: what JAX's dispatch takes, once for each jitted function."""
    return jitted(lambda x: -x, np.int8([1]))


def in_model(function: Callable[..., Any], first: Any, *others: Any) -> Callable[[], Any]:
    """The contender IN_MODEL: calls that follow each other in one program, and share a dispatch."""

    def repeated(first: Any, *others: Any) -> jax.Array:
        def step(_: int, state: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            # The barrier keeps the call in the loop.
            operand, _ = jax.lax.optimization_barrier(state)
            return operand, function(operand, *others)

        result = jax.eval_shape(function, first, *others)
        return jax.lax.fori_loop(0, _REPEATS, step, (first, jax.numpy.zeros_like(result)))[1]

    return jitted(repeated, first, *others)


def measure(row: Row, rounds: int) -> Result:
    contenders = row.contenders()
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0 if BACKEND == CUDA else _SETTLE_SECONDS)
            turns[name].append(_turn(run))
    medians = {name: statistics.median(times) * 1e6 / row.calls for name, times in turns.items()}
    if IN_MODEL in medians:
        medians[IN_MODEL] /= _REPEATS
    if row.limit is not None:
        time.sleep(_SETTLE_SECONDS)
        medians[LIMIT] = row.limit()
    inexact = _inexact(contenders, row.tolerance) if row.checks_results else set()
    return Result(row, medians, inexact, row.figures())


def _turn(run: Callable[[], Any]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end or (len(times) < 3 and sum(times) < _LONG_SECONDS):
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _inexact(contenders: Contenders, tolerance: int) -> set[str]:
    def result(name: str) -> np.ndarray:
        value = contenders[name]()
        if getattr(value, "is_quantized", False):
            value = value.int_repr()
        array = np.asarray(value).ravel()
        # Some peers have their fast path for uint8, and get the same numbers in that type.
        return array.astype(np.float64) - 128 * (array.dtype == np.uint8)

    ours = result(OURS)
    peers = contenders.keys() - {OURS, LIMIT, FLOAT, EMPTY}
    return {name for name in peers if np.abs(result(name) - ours).max() > tolerance}
