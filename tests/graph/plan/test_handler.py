"""A custom call can be made without our Python checks, so a plan checks its own attributes."""

import functools

import jax
import numpy as np
import pytest
from graphs import Network
from jax.extend.core import Primitive
from jax.interpreters import mlir
from samples import assert_same

from jaxquant._graph.plan.stretch import Stretch

pytestmark = pytest.mark.native
REFUSAL = jax.errors.JaxRuntimeError, ValueError


@pytest.fixture
def case(backend, monkeypatch):
    """The attributes of a good plan, and a function that checks its result or that of others."""
    net, written, write = Network(), [], Stretch.attributes
    x = net.conv(net.conv(net.image(6, 5, 4), 8, 3), None, 3, 2)
    x = net.join([net.slice(x, 2, 4), net.silu(x)])
    x = net.binary("Add", net.transpose(x, 2, 1, 3), net.pool("MAX", x, 2, 1))
    model, (x,), (y,) = net.case(net.pad(x, (1, 0), (0, 0), (0, 2)))
    monkeypatch.setattr(Stretch, "attributes", lambda *a: written.append(write(*a)) or written[0])
    model(x)
    ((good, _loans),) = written

    def run(attributes, x=x, result=y):
        # `ffi_call` takes no nested attributes.
        call, lower = Primitive("call"), jax.ffi.ffi_lowering("jaxquant_plan_v1")
        call.def_abstract_eval(lambda _: jax.typeof(result))
        mlir.register_lowering(call, functools.partial(lower, backend=backend, **attributes))
        return np.asarray(jax.jit(call.bind)(x))

    assert_same(run(good), y)
    yield good, run, x, y  # The loans must outlive the test.


def test_bad_calls(case):
    good, run, x, y = case
    for call, message in [
        (lambda: run(good, x=x[:, 1:]), "does not match the plan"),
        (lambda: run(good, result=np.int16(y)), "does not match the plan"),
        (lambda: run(good | {"constants": good["constants"][:64]}), "constant does not match"),
        (lambda: run(good | {"constants": "0" * 64}), "weights .* are not in this process"),
        (lambda: run(good | {"inputs": good["inputs"][:-1]}), "value is damaged"),
        (lambda: run(good | {"steps": {"0": good["steps"]["1"]}}), "not what was made"),
        (
            lambda: run(good | {"steps": {"0": good["steps"]["0"] | {"name": "fft"}}}),
            "unknown name",
        ),
    ]:
        with pytest.raises(REFUSAL, match=message):
            call()


@pytest.mark.parametrize("trials", [60, pytest.param(1500, marks=pytest.mark.long)])
def test_no_damaged_number_crashes(case, trials):
    (good, run, *_), rng, refused = case, np.random.default_rng(trials), 0
    leaves, structure = jax.tree.flatten(good)
    lists = [i for i, leaf in enumerate(leaves) if np.ndim(leaf) and leaf.dtype == np.int64]
    for _ in range(trials):
        changed, index = list(leaves), rng.choice(lists)
        numbers = changed[index] = leaves[index].copy()
        place = rng.integers(numbers.size)
        near = numbers[place] + np.array([-1, 1, 4])
        numbers[place] = rng.choice([*near, 0, -1, 2**31, 2**62, -(2**63)])
        try:
            run(structure.unflatten(changed))
        except REFUSAL:
            refused += 1
    assert trials / 2 < refused < trials
