"""A model's weights are prepared once, stay out of its programs, and are freed with them."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import plan_counts
from jax.experimental import serialize_executable
from networks import calibrate, conv, kernel, normal
from samples import assert_same, dumped_programs

import jaxquant as jq
from jaxquant import _native

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_collections")


def dense(weights, x):
    return jax.nn.relu(x @ weights[0]) @ weights[1]


def convolutions(weights, x):
    return conv(conv(x, weights[0]), weights[1], feature_group_count=2)


def embedding(weights, ids):
    return jnp.take(weights[0], ids, 0, mode="clip") @ weights[1]


IDS = np.int32(np.random.default_rng(0).integers(-99, 5099, (6, 7)))
# Each has its function, the shapes of its weights, an input, and the width of its activations.
CASES = {
    "dense": (dense, [(512, 512), (512, 512)], normal(6, 512), 8),
    "16 bits": (dense, [(512, 512), (512, 512)], normal(6, 512), 16),
    "convolutions": (convolutions, [(3, 3, 128, 256), (3, 3, 128, 256)], normal(6, 4, 4, 128), 8),
    "embedding": (embedding, [(5000, 64), (64, 8)], IDS, 8),
}


def new_case(name, seed=0, **recipe):
    """Returns a model, its input, and the result of `simulate`, which runs no plan."""
    fn, shapes, x, bits = CASES[name]
    weights = [kernel(*shape, seed=2 * seed + index) for index, shape in enumerate(shapes)]
    scales = calibrate(fn, weights, x, recipe=jq.Recipe(activations=bits, **recipe))
    return (
        jq.convert(fn, scales, weights, x[:1]),
        x,
        np.asarray(jq.simulate(fn, scales)(weights, x)),
    )


def arranged_bytes():
    gc.collect()
    return _native.arranged_bytes()


@pytest.mark.native
@pytest.mark.products
@pytest.mark.parametrize("name", CASES)
def test_all_programs_share_one_copy(backend, name):
    before = arranged_bytes()
    model, x, expected = new_case(name, seed=1)
    copies, jitted = [], jax.jit(model)
    with plan_counts() as counts:
        for run, batch in (model, 1), (model, 2), (jitted, 3), (jitted, 6), (model, 5):
            assert_same(run(x[:batch]).dequantize(), expected[:batch])
            copies.append((arranged_bytes() - before) / model.nbytes)
    assert counts["plan"] >= 5
    # Without VNNI, the fused kernels hold each weight in 16 bits.
    assert 0.9 < copies[0] < 2.1
    # AMX has one layout for few rows, and one for many.
    assert len(set(copies)) <= (2 if backend == "amx" else 1)
    assert len(jitted.lower(x).as_text()) < model.nbytes / 10
    del model, jitted, run
    assert arranged_bytes() == before


@pytest.mark.parametrize(("kernels", "overrides"), [("auto", {"*": "float"}), ("jnp", {})])
def test_weights_that_no_plan_takes_are_arguments(kernels, overrides, tmp_path):
    model, x, expected = new_case("dense", overrides=overrides)
    with dumped_programs(tmp_path), jq.use_backend(kernels):
        found = model(x)
    assert_same(found.dequantize(), expected)
    assert 0 < max(file.stat().st_size for file in tmp_path.iterdir()) < model.nbytes / 2


def test_weights_on_another_device_follow_the_input():
    model, x, expected = new_case("dense", overrides={"*": "float"})
    first, second = jax.devices("cpu")[:2]
    model = jax.device_put(model, first)
    found = model(jax.device_put(x, second))
    assert found.values.devices() == {second}
    assert_same(found.dequantize(), expected)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=[first, second])):
        assert_same(model(x).dequantize(), expected)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh_all_weights_are_arguments(axis_type, tmp_path):
    model, x, expected = new_case("dense")
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    with dumped_programs(tmp_path):
        found = model(jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch"))))
    assert_same(found.dequantize(), expected)
    assert 0 < max(file.stat().st_size for file in tmp_path.iterdir()) < model.nbytes / 2


def test_a_dropped_model_frees_its_arrays():
    model, x, _ = new_case("dense")
    model(x).values.block_until_ready()
    weights = weakref.ref(max(jax.tree.leaves(model), key=np.size))
    del model
    gc.collect()
    assert weights() is None


def test_a_lowered_program_outlives_its_model():
    before = arranged_bytes()
    model, x, expected = new_case("dense", seed=2)
    lowered = jax.jit(model).lower(x)
    del model
    gc.collect()
    compiled = lowered.compile()
    assert_same(compiled(x).dequantize(), expected)
    del lowered, compiled
    assert arranged_bytes() == before


def test_weights_that_are_changed_in_place_reach_no_program():
    model, x, expected = new_case("dense", seed=3)
    writable = jax.tree.map(np.array, model)
    writable(x[:1]).values.block_until_ready()
    max(jax.tree.leaves(writable), key=np.size)[:] = 0
    with jq.use_backend("portable"):  # It has another layout, which is yet to be prepared.
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="changed in place"):
            writable(x).values.block_until_ready()
        assert_same(model(x).dequantize(), expected)


def python(program, folder, **settings):
    settings |= {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_persistent_cache_serves_only_the_same_weights(tmp_path):
    program = """if True:
        import jax, jaxquant as jq
        model, x = jq.load("case")
        x = jax.numpy.asarray(x)
        jax.monitoring.register_event_listener(lambda name: "cache_miss" in name and print("miss"))
        y = model(x).values.tolist()
        print(y, jq._native.plan_counts()["plan"])
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    model, x, _ = new_case("dense")
    # This one differs in nothing but the order of its packed codes.
    other = jax.tree.map(lambda a: a[:, ::-1] if a.ndim == 4 else a, model)
    for stored, is_cached in (model, False), (other, False), (model, True):
        jq.save([stored, x], tmp_path / "case")
        said = python(program, tmp_path, **settings)
        assert said.endswith(f"{jax.jit(lambda m: m(x))(stored).values.tolist()} 1\n")
        assert ("miss" not in said) == is_cached


@pytest.mark.slow
def test_a_pickled_executable_brings_its_weights(tmp_path):
    model, x, _ = new_case("dense")
    compiled = jax.jit(lambda x: model(x).values).lower(x).compile()
    (tmp_path / "case").write_bytes(pickle.dumps((serialize_executable.serialize(compiled), x)))
    program = """if True:
        import pickle, jax, jaxquant
        from jax.experimental.serialize_executable import deserialize_and_load
        stored, x = pickle.load(open("case", "rb"))
        print(deserialize_and_load(*stored, "cpu", jax.devices()[:1])(x).tolist())
    """
    assert python(program, tmp_path) == f"{jax.jit(lambda m: m(x))(model).values.tolist()}\n"


MEASURE = """
import jax, numpy as np, jaxquant as jq

def megabytes(field):
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith(field)) / 1024

model = jq.load("model")
jax.jit(abs)(1.0).block_until_ready()
open("/proc/self/clear_refs", "w").write("5")  # This resets the peak.
sizes = [megabytes("VmRSS")]
for batch in range(1, 5):
    model(np.ones((batch, 4096), np.float32)).values.block_until_ready()
    sizes.append(megabytes("VmHWM"))
print(*np.diff(sizes) * 2**20 / model.nbytes, jq._native.plan_counts()["product"])
"""


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:quantized with these scales")
def test_the_memory_of_a_model_of_160_mib(tmp_path):
    def fn(weights, x):
        for w in weights:
            x = x @ w
        return x

    weights, x = [kernel(4096, 4096, seed=seed) for seed in range(10)], normal(4, 4096)
    jq.save(jq.convert(fn, calibrate(fn, weights, x), weights, x), tmp_path / "model")
    first, *further, products = map(float, python(MEASURE, tmp_path).split())
    assert products == 4 * 10
    assert first < 3
    assert max(further) < 0.1
