import gc
import os
from pathlib import Path

import jax
import pytest
from combinations import covering, parameters_of
from hypothesis import HealthCheck, settings

import jaxquant as jq
from jaxquant import _native

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and few of them are garbage.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# These differ from the set that they extend only in their products.
EXTENSIONS = ("amx", "vnni", "avx_vnni", "i8mm", "dotprod")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        type=lambda names: jq.backends()[:-1] if names == "native" else names.split(","),
        help="run only the tests of these back ends, separated by commas, or 'native' for all "
        "kernels; by default the best instruction set and jnp",
    )
    parser.addoption(
        "--every-combination",
        action="store_true",
        help="run every combination of a test's parameters; by default each value runs at least "
        "once on each back end",
    )
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backends") or jq.backends()
        if not metafunc.definition.get_closest_marker("products"):
            chosen = [name for name in chosen if name not in EXTENSIONS]
            if not metafunc.config.getoption("backends"):
                best = next(name for name in chosen if name != "cuda")
                chosen = [name for name in chosen if name in ("cuda", best, "jnp")]
        if metafunc.definition.get_closest_marker("native"):
            chosen = [name for name in chosen if name != "jnp"]
        if not metafunc.definition.get_closest_marker("cuda"):
            chosen = [name for name in chosen if name != "cuda"]
        metafunc.parametrize("backend", chosen, indirect=True)


def backend_of(item):
    is_for_gpu = item.get_closest_marker("any_device") and "on_cpu" not in item.fixturenames
    return parameters_of(item).get("backend", "cuda" if is_for_gpu else None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("backends"):
        items[:] = [item for item in items if backend_of(item) in chosen]
    if not config.getoption("every_combination"):
        items[:] = covering(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = "models" in item.fixturenames  # they are others' data, which a clone lacks
    if report.skipped and item.config.getoption("no_skips") and not may_skip:
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report


def call_counts():
    return _native.call_counts() | {"cuda": _native.cuda_calls()}


@pytest.fixture
def backend(request):
    """Selects each back end in turn, and fails unless its kernels, and no others, ran.

    "jnp" runs on the default device, which is a GPU if there is one.
    """
    device = None if request.param in ("cuda", "jnp") else jax.devices("cpu")[0]
    before = call_counts()
    with jq.use_backend(request.param), jax.default_device(device):
        yield request.param
    ran = {name for name, count in call_counts().items() if count != before[name]}
    assert ran == {request.param} - {"jnp"}


def without_fusion_emitters(get_compile_options):
    """XLA's emitters in MLIR take half of the time to compile a small function."""

    def wrapped(*args, env_options_overrides=None, **kwargs):
        overrides = {"xla_cpu_use_fusion_emitters": False} | (env_options_overrides or {})
        return get_compile_options(*args, env_options_overrides=overrides, **kwargs)

    return wrapped


@pytest.fixture(autouse=True)
def optimization(request, monkeypatch):
    """Compiling is most of the time, so XLA and LLVM optimize only where that is under test."""
    is_wanted = (
        parameters_of(request.node).get("backend") == "jnp"
        or request.node.get_closest_marker("optimized")
        or jax.default_backend() != "cpu"
    )
    jax.config.update("jax_disable_most_optimizations", not is_wanted)
    if not is_wanted and jax.__version_info__ < (0, 11):  # Later ones are quicker, and lack it.
        from jax._src import compiler  # No public option can be set for one test's eager calls.

        quick = without_fusion_emitters(compiler.get_compile_options)
        monkeypatch.setattr(compiler, "get_compile_options", quick)


@pytest.fixture(scope="module")
def quick_collections():
    """Hides the objects of earlier tests from `gc.collect`, which would take seconds for them."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def lenient():
    """JAX's default promotion, on which users' functions and other libraries rely."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def models():
    folder = Path(os.environ.get("JAXQUANT_MODELS", Path(__file__).parents[2] / "shared/models"))
    if not folder.is_dir():
        pytest.skip(f"the public models are not in {folder}; see docs/architecture.md")
    return folder
