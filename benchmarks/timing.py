"""Times contenders in turns, so that they all meet the same state of the machine."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
OURS, LIMIT = "jaxquant", "limit"
_TURN_SECONDS = 0.03
# The peers' threads spin after a call, and would take cores from the next contender.
_SETTLE_SECONDS = 0.06

Contenders = dict[str, Callable[[], Any]]


class Row(NamedTuple):
    group: str
    case: str
    contenders: Callable[[], Contenders]  # deferred, so that one row's arrays live at a time
    checks_results: bool = True


class Result(NamedTuple):
    row: Row
    microseconds: dict[str, float]
    inexact: set[str]  # contenders whose result differs from ours


def jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A contender whose arguments are traced and already on the device."""
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    if isinstance(compiled(*placed), jax.Array):
        return lambda: compiled(*placed).block_until_ready()
    return lambda: jax.block_until_ready(compiled(*placed))


def measure(row: Row, rounds: int) -> Result:
    contenders = row.contenders()
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            turns[name].append(_turn(run))
    medians = {name: statistics.median(times) * 1e6 for name, times in turns.items()}
    return Result(row, medians, _inexact(contenders) if row.checks_results else set())


def _turn(run: Callable[[], Any]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _inexact(contenders: Contenders) -> set[str]:
    def result(name: str) -> np.ndarray:
        value = contenders[name]()
        is_quantized_tensor = getattr(value, "is_quantized", False)
        return np.asarray(value.int_repr() if is_quantized_tensor else value).ravel()

    ours = result(OURS)
    return {name for name in contenders.keys() - {LIMIT} if not np.array_equal(result(name), ours)}
