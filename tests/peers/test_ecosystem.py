"""Our pytrees inside other libraries' modules and checkpoints."""

import pickle
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from samples import assert_same

import jaxquant as jq

X = np.float32(np.random.default_rng(0).normal(0, 2, (8, 4)))


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def everything():
    params = jq.choose_params(X, jq.QType(4, narrow=True), axis=0, block_size=4)
    observers = [
        jq.MinMaxObserver(),
        jq.MovingAverageObserver(4, momentum=0.5),
        jq.HistogramObserver(8, axis=0),
    ]
    return {
        "params": params,
        "array": jq.quantize(X, params),
        "observers": [observer.update(X) for observer in observers],
    }


def test_pickle():
    jax.tree.map(assert_same, pickle.loads(pickle.dumps(everything())), everything())


def test_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", everything())
        restored = checkpointer.restore(tmp_path / "saved", jax.eval_shape(everything))
    jax.tree.map(assert_same, restored, everything())


START = jq.QParams(0.25, 1, jq.QType(4))
WEIGHTS = jq.quantize_dynamic(X.T)


def loss_of(params, weights):
    return (jq.fake_quantize(X, params) @ weights.dequantize()).sum()


def after_one_step():
    gradient = jax.grad(loss_of)(START, WEIGHTS)
    assert gradient.scale != 0
    return jax.tree.map(lambda value, slope: value - 2.0**-12 * slope, START, gradient)


OPTIMIZER = optax.chain(optax.sgd(2.0**-12), optax.stateless(jq.limit_updates))


def test_flax_nnx():
    class Layer(nnx.Module):
        def __init__(self):
            self.params = nnx.Param(START)
            self.weights = nnx.Variable(WEIGHTS)
            self.observer = nnx.BatchStat(jq.MinMaxObserver())

        def __call__(self):
            self.observer.set_value(self.observer.get_value().update(X))
            return loss_of(self.params.get_value(), self.weights.get_value())

    layer = Layer()
    optimizer = nnx.Optimizer(layer, OPTIMIZER, wrt=nnx.Param)
    nnx.jit(lambda layer, optimizer: optimizer.update(layer, nnx.grad(Layer.__call__)(layer)))(
        layer, optimizer
    )
    jax.tree.map(np.testing.assert_allclose, layer.params.get_value(), after_one_step())
    jax.tree.map(assert_same, layer.observer.get_value().choose_params(), jq.choose_params(X))


def test_equinox(tmp_path):
    class Layer(eqx.Module):
        params: jq.QParams
        rest: dict

    layer = Layer(START, everything() | {"weights": WEIGHTS})

    @eqx.filter_jit
    def step(layer):
        gradient = eqx.filter_grad(lambda layer: loss_of(layer.params, layer.rest["weights"]))(
            layer
        )
        trained = eqx.filter(layer, eqx.is_inexact_array)
        return eqx.apply_updates(
            layer, OPTIMIZER.update(gradient, OPTIMIZER.init(trained), trained)[0]
        )

    trained = step(layer)
    jax.tree.map(np.testing.assert_allclose, trained.params, after_one_step())
    eqx.tree_serialise_leaves(tmp_path / "saved.eqx", trained)
    jax.tree.map(assert_same, eqx.tree_deserialise_leaves(tmp_path / "saved.eqx", layer), trained)


def test_the_core_imports_none_of_them():
    modules = subprocess.check_output(
        [sys.executable, "-c", "import sys, jaxquant; print(*sys.modules)"]
    )
    assert {b"jaxquant", b"flax", b"equinox", b"optax", b"orbax"} & set(modules.split()) == {
        b"jaxquant"
    }
