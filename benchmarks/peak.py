"""The rate at which all threads together could multiply bytes exactly. See peak.cc."""

import ctypes
import functools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import BACKEND, THREADS


@functools.cache
def products_per_microsecond() -> float | None:
    """None for a back end that peak.cc lacks."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cc"), f"{folder}/peak.so"
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        loop = getattr(ctypes.CDLL(library), BACKEND, None)
    if loop is None:
        return None
    loop.restype = ctypes.c_int64

    def rate(pool: ThreadPoolExecutor) -> float:
        start = time.perf_counter()
        products = sum(pool.map(lambda _: loop(), range(4 * THREADS)))
        return products / (time.perf_counter() - start) / 1e6

    with ThreadPoolExecutor(THREADS) as pool:
        return max(rate(pool) for _ in range(5))
