import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import samples

import jaxquant as jq
from jaxquant import _native

QUANTIZE = "import jaxquant as jq; print(jq.backends(), jq.quantize(1.7, jq.QParams(1)).values)"

# Makes one real handler tell XLA that it was built on version 0.0 of the FFI, which has expired.
EXPIRE = """
import ctypes, importlib.util, sys
from importlib.machinery import PathFinder
import jax

folders = importlib.util.find_spec("jaxquant").submodule_search_locations
native = importlib.util.module_from_spec(PathFinder.find_spec("jaxquant._native", folders))
native.__spec__.loader.exec_module(native)
sys.modules["jaxquant._native"] = native

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
targets, plan = dict(cpu=native.targets("cpu"), cuda=dict()), native.plan_target()
native.targets, native.plan_target = targets.get, lambda: plan
name = sys.argv[1]
holder = plan if name in plan else targets["cpu"]
real = Handler(address_in(holder[name], None))

@Handler
def expired(frame):
    error = real(frame)
    extension = ctypes.c_void_p.from_address(frame + 8).value  # XLA_FFI_CallFrame.extension_start
    metadata = ctypes.c_void_p.from_address(extension + 24).value
    ctypes.c_int.from_address(metadata + 28).value = 0  # api_version.minor_version
    return error

holder[name] = jax.ffi.pycapsule(expired)
"""

pytestmark = pytest.mark.usefixtures("on_cpu")


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def test_order():
    assert jq.backends()[-2:] == ("portable", "jnp")
    needs = {"amx": "amx_int8", "vnni": "avx512_vnni", "avx512": "avx512vl"}
    needs |= {name: name for name in ("avx_vnni", "avx2", "i8mm", "dotprod", "neon")}
    usable = [name for name, feature in needs.items() if feature in _native.cpu_features()]
    *built, _ = _native.call_counts()
    assert built[:1] == usable[:1]  # A build for this host alone may lack the lesser sets.
    assert built == [name for name in usable if name in built]


def test_a_jitted_function_follows_the_choice():
    function = jax.jit(lambda x: jq.quantize(x, jq.QParams(1)).values)

    def served_by():
        before = _native.call_counts()
        function(1.0).block_until_ready()
        return [name for name, count in _native.call_counts().items() if count > before[name]]

    best = next(iter(_native.call_counts()))
    with jq.use_backend("auto"):
        assert served_by() == [best]
        with jq.use_backend("PORTABLE"):
            assert served_by() == ["portable"]
            with jq.use_backend("jnp"):
                assert served_by() == []
        assert served_by() == [best]


def test_an_absent_back_end_is_an_error():
    absent = "avx2" if "neon" in jq.backends() else "neon"
    with pytest.raises(ValueError, match=f"'portable', 'jnp'.* got '{absent}'"):
        jq.use_backend(absent)
    assert (
        "JAXQUANT_BACKEND must be one of" in python("-c", QUANTIZE, JAXQUANT_BACKEND=absent).stderr
    )


def test_the_report_follows_the_environment():
    report = python("-m", "jaxquant", JAXQUANT_BACKEND="Portable").stdout
    assert "in use       portable\n" in report
    assert f"jax          {jax.__version__}\n" in report


@pytest.mark.parametrize(
    ("extension", "words"),
    [
        ("None", "could not be loaded"),
        ("Fake(version='0.0.1')", "belong to version 0.0.1"),
        (f"Fake(version='{jq.__version__}', jaxlib_version='99.0')", "pip install 'jax>=99.0'"),
    ],
)
def test_an_unusable_extension_warns_once_and_falls_back(extension, words):
    setup = "import sys; from types import SimpleNamespace as Fake"
    result = python("-c", f"{setup}; sys.modules['jaxquant._native'] = {extension}; {QUANTIZE}")
    assert result.stdout == "('jnp',) 2\n"
    assert result.stderr.count("RuntimeWarning") == 1
    assert words in result.stderr


@pytest.mark.parametrize("handler", ["jaxquant_block_product_v1", "execute"])
@pytest.mark.parametrize("start", ["pass", "jax.devices()"], ids=["unstarted", "started"])
def test_a_jaxlib_that_refuses_a_handler_warns_once_and_falls_back(handler, start):
    result = python("-c", f"{EXPIRE}{start}; {QUANTIZE}", handler)
    assert result.stdout == "('jnp',) 2\n", result.stderr
    assert result.stderr.count("RuntimeWarning") == 1
    assert "cannot be registered with jaxlib" in result.stderr
    assert "API version (0.0)" in result.stderr


def test_unprobed_such_a_handler_would_break_the_cpu_back_end():
    register = "jax.ffi.register_ffi_target(name, holder[name]); print('accepted'); jax.devices()"
    result = python("-c", EXPIRE + register, "jaxquant_quantize_v1")
    assert result.stdout == "accepted\n"
    assert "Unable to initialize backend 'cpu'" in result.stderr


def test_other_platforms_get_the_jnp_lowering():
    traced = jax.jit(jq.quantize).trace(np.float32([1]), jq.QParams(1))
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    with jq.use_backend("auto"):
        assert samples.kernel_calls(samples.compiled_text(jq.quantize, 1.0, jq.QParams(1))) == 1


def test_by_default_a_gpu_takes_only_the_kernel_that_beats_fusion():
    def calls_a_kernel(function, *arguments):
        with jq.use_backend("auto"):
            traced = jax.jit(function).trace(np.ones(4, np.int32), *arguments)
        return "custom_call @jaxquant" in traced.lower(lowering_platforms=("cuda",)).as_text()

    assert not calls_a_kernel(jq.output_stage, 2**30, 0)
    is_built = bool(_native.targets("cuda"))
    assert calls_a_kernel(lambda x: jq.quantize_dynamic(x.astype(np.float32))) == is_built


@pytest.mark.parametrize(("primitives", "products"), [(False, False), (True, False)])
def test_a_gpu_that_cannot_load_a_kernel_gets_the_definition(primitives, products):
    program = f"""if True:
        import jax, numpy as np, jaxquant as jq
        from jaxquant._runtime import backend
        backend._gpus = lambda: [0]
        backend.extension.gpu_runs_primitives = lambda _: {primitives}
        backend.extension.gpu_runs_products = lambda _: {products}
        def fn(x):
            return jq.ops.matmul(q := jq.quantize_dynamic(x), q, to="int32")
        text = jax.jit(fn).trace(np.eye(64)).lower(lowering_platforms=("cuda",)).as_text()
        print("cuda" in jq.backends(), "@jaxquant_quantize" in text, "@jaxquant_product" in text)
    """
    runs = primitives and bool(_native.targets("cuda"))
    assert python("-c", program).stdout == f"{runs} {runs} False\n"
