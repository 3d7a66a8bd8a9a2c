import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"


@pytest.mark.long
def test_the_executor_under_thread_sanitizer(tmp_path):
    sources = [
        HERE / "executor_test.cc",
        NATIVE / "runtime/executor.cc",
        NATIVE / "runtime/recruiting.cc",
        NATIVE / "runtime/team.cc",
    ]
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{NATIVE}"]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "test"], check=True)
    done = subprocess.run([tmp_path / "test"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0 failures\n", "")


UNDER_LOAD = """
import threading
import jax, jax.numpy as jnp, numpy as np
import jaxquant as jq

def fn(w, x):
    return x @ w

rng = np.random.default_rng(0)
w, x = np.float32(rng.normal(size=(256, 256)) / 16), np.float32(rng.normal(size=(128, 256)))
model = jq.convert(fn, jq.calibrate(fn, w, [x]), w, x)
codes = jq.quantize(x, model.inputs[0].params).values
loop = jax.jit(lambda x: jax.lax.fori_loop(0, 4000, lambda _, x: model(x).values, x))
expected = np.asarray(loop(codes))

square, large = jax.jit(lambda a: a @ a), jnp.ones((3000, 3000))
square(large).block_until_ready()
is_done = threading.Event()

def keep_busy():
    while not is_done.is_set():
        square(large).block_until_ready()

(other := threading.Thread(target=keep_busy)).start()
print([np.array_equal(loop(codes), expected) for _ in range(5)], jq._native.plan_counts()["plan"])
is_done.set()
other.join()
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_calls_end_while_another_thread_keeps_the_pool_busy():
    # The program takes a few seconds. The limit only turns a hang into a failure.
    said = subprocess.check_output(
        [sys.executable, "-c", UNDER_LOAD],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAXQUANT_BACKEND": "auto"},
        text=True,
        timeout=180,
    )
    assert said == f"{[True] * 5} 24000\n"
