"""An override may name one layer of a stack, and the report shows each."""

import pickle

import jax
import jax.numpy as jnp
import orbax.checkpoint
import pytest
from packed_functions import as_floats, assert_near, kernel_calls, normal
from samples import assert_same

import jaxquant as jq

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("lenient")]

X, WEIGHTS = normal(5, 64), {"layers": {"up": normal(4, 96, 64), "down": normal(4, 96, 64, seed=1)}}


def layer(x, w):
    return x + jnp.tanh(x @ w["up"].T) @ w["down"]


def at(w, i):
    return jax.tree.map(lambda stack: stack[i], w["layers"])


def scanned(w, x):
    return jax.lax.scan(lambda x, own: (layer(x, own), None), x, w["layers"])[0]


def packed(overrides, fn=scanned):
    return jq.quantize_weights(
        fn, WEIGHTS, X, recipe=jq.Recipe(weights=4, block_size=32, overrides=overrides)
    )


def bits_of(small):
    return {
        row.name: [own.bits for own in row.layers] for row in jq.report(scanned, small, WEIGHTS, X)
    }


@pytest.mark.parametrize("pattern", ["layers/up/2", "layers/2/up", "*/UP/2"])
def test_a_number_names_a_layer(pattern):
    small = packed({pattern: {"weights": 8}})
    assert bits_of(small) == {"layers/down": [4.5] * 4, "layers/up": [4.5, 4.5, 8.5, 4.5]}
    narrow, wide = (as_floats(packed(x))["layers"]["up"] for x in ({}, {"*": {"weights": 8}}))
    assert_same(as_floats(small)["layers"]["up"], narrow.at[2].set(wide[2]))


@pytest.mark.parametrize(
    ("fn", "calls"),
    [
        (scanned, 4),
        (lambda w, x: jax.lax.fori_loop(0, 4, lambda i, x: layer(x, at(w, i)), x), 4),
        (lambda w, x: layer(layer(layer(x, at(w, 0)), at(w, 1)), at(w, 3)), 5),
        (lambda w, x: scanned(jax.tree.map(lambda a: a[1:].astype(jnp.bfloat16), w), x), 4),
    ],
)
def test_each_layer_runs_in_its_own_type(fn, calls):
    small = packed({"layers/1": {"weights": 8}, "layers/down/3": "float"}, fn)
    assert_same(as_floats(small)["layers"]["down"][3], WEIGHTS["layers"]["down"][3])
    assert len(kernel_calls(jq.dynamic(fn), small, X)) == calls
    assert_near(jax.jit(jq.dynamic(fn))(small, X), jax.jit(fn)(as_floats(small), X))


def test_a_layer_that_the_stack_lacks_is_refused():
    with pytest.raises(ValueError, match=r"matches no weight.*layers/up \(layers 0 to 3\)"):
        packed({"layers/up/4": "float"})


@pytest.mark.thorough
def test_it_is_stored_whole(tmp_path):
    small, run = (
        packed({"layers/1": {"weights": 8}, "layers/3": "float"}),
        jax.jit(jq.dynamic(scanned)),
    )
    jq.save(small, tmp_path / "small")
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", small)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", small)
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(
                tmp_path / "orbax", packed({"layers/2": {"weights": 8}, "layers/3": "float"})
            )
    for found in restored, jq.load(tmp_path / "small"), pickle.loads(pickle.dumps(small)):
        assert_same(run(found, X), run(small, X))
