"""The JAX transforms around a primitive never change its result."""

import concurrent.futures

import jax
import numpy as np
import pytest
import samples
from cases import CASES, every_case
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.cuda


def _in_scan(function, data):
    return jax.lax.scan(lambda _, row: (None, function(row)), None, data)[1]


TRANSFORMS = {
    "eager": lambda function, data: function(data),
    "vmap": lambda function, data: jax.vmap(function)(data),
    "scan": _in_scan,
    "checkpoint": lambda function, data: jax.checkpoint(function)(data),
}


@every_case
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS.keys())
def test_constant_and_traced_parameters(backend, case, transform):
    data, *parameters = case.draw(np.random.default_rng(0), (4, 1001), ())

    def run(data, parameters):
        return transform(lambda data: case.run(data, *parameters), data)

    expected = case.expect(data, *parameters)
    assert_same(run(data, parameters), expected)
    assert_same(jax.jit(run)(data, parameters), expected)
    assert_same(jax.jit(lambda data: run(data, parameters))(data), expected)


@every_case
@pytest.mark.slow
def test_vmap_over_any_operand_is_one_call(backend, case):
    rng = np.random.default_rng(1)
    examples = [case.draw(rng, (70, 70), (1, 70)) for _ in range(3)]
    count = len(examples[0])
    choices = [{i: 1} for i in range(count)] + [
        {0: 0},
        {0: 2, 1: 0},
        dict.fromkeys(range(count), 0),
    ]
    for mapped in choices:
        rows = [
            [row[i] if i in mapped else examples[0][i] for i in range(count)] for row in examples
        ]
        operands = [
            np.stack([row[i] for row in rows], mapped[i]) if i in mapped else rows[0][i]
            for i in range(count)
        ]
        place = mapped.get(0, 0)
        function = jax.vmap(case.run, [mapped.get(i) for i in range(count)], place)
        compiled = jax.jit(function).lower(*operands).compile()
        expected = np.stack([case.expect(*row) for row in rows], place)
        assert_same(compiled(*operands), expected)
        if backend != "jnp":
            assert samples.kernel_calls(compiled.as_text()) == 1
            assert "while" not in compiled.as_text()
            assert compiled.memory_analysis().temp_size_in_bytes < expected.size


@every_case
@pytest.mark.parametrize("shape", [(), (3,), (2500,)])
@pytest.mark.slow
def test_nested_vmap_over_data_and_scales(backend, case, shape):
    rng = np.random.default_rng(2)
    data = case.draw(rng, (3, *shape), ())[0]
    parameters = case.draw(rng, 40, 40)[1:]
    over_parameters = jax.vmap(case.run, (None, *[0] * len(parameters)))
    function = jax.vmap(over_parameters, (0, *[None] * len(parameters)))
    expected = case.expect(data[:, None], *(p.reshape(40, *[1] * len(shape)) for p in parameters))
    assert_same(jax.jit(function)(data, *parameters), expected)


@every_case
@pytest.mark.slow
def test_x64_mode(backend, case):
    data, *parameters = case.draw(np.random.default_rng(3), 99, ())
    with jax.enable_x64(True):
        scalars = [parameter.item() for parameter in parameters]
        assert_same(case.run(data, *scalars), case.expect(data, *parameters))
        assert_same(jax.jit(case.run)(data, *scalars), case.expect(data, *parameters))


def test_without_jit(backend):
    operands = CASES["quantize"].draw(np.random.default_rng(4), 99, ())
    with jax.disable_jit():
        assert_same(CASES["quantize"].run(*operands), CASES["quantize"].expect(*operands))


@every_case
def test_new_parameters_compile_nothing(case):
    traces = []

    @jax.jit
    def function(*operands):
        traces.append(None)
        return case.run(*operands)

    for seed in range(3):
        operands = case.draw(np.random.default_rng(seed), 50, ())
        assert_same(function(*operands), case.expect(*operands))
    assert len(traces) == 1


def test_eight_threads_at_once(backend):
    device = jax.config.jax_default_device

    def work(seed):
        case = list(CASES.values())[seed % len(CASES)]
        operands = case.draw(np.random.default_rng(seed), (2100, 130), (1, 130))
        expected = case.expect(*operands)
        with jq.use_backend(backend), jax.default_device(device):
            for _ in range(10):
                assert_same(case.run(*operands), expected)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
