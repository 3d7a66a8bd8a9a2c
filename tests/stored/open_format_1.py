"""Opens one sort of stored thing, as a user's new process would, and compares the results."""

import pickle
import sys
import tempfile
from pathlib import Path

import format_1
import jax
import numpy as np
from format_1 import FOLDER, PAIR, WEIGHTS, with_float_layer
from networks import decibels
from samples import assert_same

import jaxquant as jq

EXPECTED = np.load(FOLDER / "results.npz")


def compare(name, arrays):
    assert len(arrays) == sum(key.startswith(f"{name}/") for key in EXPECTED) > 0, name
    for index, array in enumerate(arrays):
        assert_same(array, EXPECTED[f"{name}/{index}"])


def compare_all(things):
    results = format_1.use_things(things)
    # Today the input of a float layer is not rounded, so this result may only have got better.
    (codes, scale, zero_point), truth = results.pop("float_scales"), with_float_layer(WEIGHTS, PAIR)
    ratios = [
        decibels(scale * (c - zero_point), truth) for c in (codes, EXPECTED["float_scales/0"])
    ]
    assert ratios[0] >= ratios[1] > 30
    for name, arrays in results.items():
        compare(name, arrays)


def unpickled():
    return pickle.loads((FOLDER / "things.pickle").read_bytes())


def open_pickles():
    things = unpickled()
    compare_all(things)
    assert things["recipe"] == jq.Recipe(activations=8, **format_1.RECIPE)  # the default then
    assert things["qtype"] == jq.QType(5, signed=False)
    assert [row.name for row in things["report"]] == [x.name for x in things["model"].layers]
    assert "softmax_0" in str(things["report"])


def open_checkpoint_and_programs():
    """Both need today's trees to have the structure that the release gave them."""
    import orbax.checkpoint

    things, stored, folder = format_1.make_things(), unpickled(), tempfile.TemporaryDirectory()
    # Its normalization is now a layer. docs/storage.md says how to get a template for such scales.
    things["float_scales"] = stored["float_scales"]
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        arrays = checkpointer.restore(FOLDER / "orbax")
        compare_all(jq.migrate_checkpoint(arrays, jax.tree.map(np.zeros_like, things)))
        # What has the default types opens with a template, as it did then.
        for name in "scales", "model", "keyed_model", "observers":
            checkpointer.save(path := Path(folder.name) / name, {name: arrays[name]})
            restored = checkpointer.restore(path, {name: jax.tree.map(np.zeros_like, things[name])})
            jax.tree.map(assert_same, *map(jax.tree.leaves, (restored, stored[name])))
    # A program takes the Model that was stored with it. Only one with keys differs from a new one.
    things["keyed_model"] = stored["keyed_model"]
    for name, arguments in format_1.program_arguments(things).items():
        program = jax.export.deserialize(bytearray((FOLDER / f"{name}.exported").read_bytes()))
        compare(f"{name}.exported", jax.tree.leaves(program.call(*arguments)))


def open_tflite():
    model = jq.tflite.load(FOLDER / "model.tflite")
    compare("model.tflite", jax.tree.leaves(model(format_1.IMAGES)))


if __name__ == "__main__":
    globals()[f"open_{sys.argv[1]}"]()
    print("equal")
