"""`python -m benchmarks.first_calls`: seconds for the first call of each step of a conversion."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxquant as jq


def network(weights: list[dict[str, Any]], x: Any) -> Any:
    for layer in weights:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x


def seconds(depth: int, width: int = 32) -> list[float]:
    rng, times = np.random.default_rng(0), []
    x = rng.standard_normal((16, width), np.float32)
    weights = jax.device_put(
        [
            {
                "w": np.eye(width) + rng.normal(0, 0.01, (width, width)),
                "b": rng.normal(0, 0.01, width),
            }
            for _ in range(depth)
        ]
    )

    def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments, **options))
        times.append(time.perf_counter() - start)
        return result

    def loss(scales: Any, weights: Any) -> jax.Array:
        return (network if scales is None else jq.simulate(network, scales))(weights, x).sum()

    jax.clear_caches()
    scales = timed(jq.calibrate, network, weights, [x], progress=False)
    timed(jq.report, network, timed(jq.convert, network, scales, weights, x), weights, x)
    for given in scales, None:
        timed(jax.jit(jax.grad(loss, (0, 1))), given, weights)
    return times


if __name__ == "__main__":
    print(
        "| Dense layers | `calibrate` | `convert` | `report` | gradient of `simulate` | of float |"
    )
    print("| ---: " * 6 + "|")
    for depth in 10, 100, 300:
        print(f"| {depth} | {' | '.join(f'{time:.1f}' for time in seconds(depth))} |", flush=True)
