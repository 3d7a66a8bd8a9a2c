"""What users stored with release 0.2.0 opens, and gives the bits that it gave then."""

import pickle
import re

import format_2
import jax
import numpy as np
import orbax.checkpoint
import pytest
from format_2 import FOLDER, FUNCTIONS, W
from samples import assert_same

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")
EXPECTED = np.load(FOLDER / "results.npz")
GROUPS = "scales", "models", "loaded", "streaming", "weights"


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((FOLDER / "things.pickle").read_bytes())


def compare(name, arrays, steps=0):
    assert len(arrays) == sum(key.startswith(f"{name}/") for key in EXPECTED) > 0, name
    for index, array in enumerate(arrays):
        expected = EXPECTED[f"{name}/{index}"]
        if steps and expected.dtype == np.int8:
            np.testing.assert_allclose(np.int32(array), np.int32(expected), rtol=0, atol=steps)
        else:
            assert_same(array, expected)


def check(group, name, restored):
    # XLA computes a float layer, and its last bit can change a code on another processor.
    steps = 1 if name in ("float_layers", "first_kinds") else 0
    compare(f"{group}/{name}", format_2.use(group, name, restored), steps)


def restore(folder, *template):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / folder, *template)


@pytest.mark.parametrize("group", [pytest.param("scales", marks=pytest.mark.thorough), *GROUPS[1:]])
def test_pickles(group, stored):
    for name, restored in stored[group].items():
        check(group, name, restored)


def test_a_saved_file_holds_what_the_pickle_does(stored):
    loaded = jq.load(FOLDER / "things.safetensors")
    for group in GROUPS:
        assert jax.tree.structure(loaded[group]) == jax.tree.structure(stored[group])
        jax.tree.map(assert_same, loaded[group], stored[group])
    assert loaded["recipe"] == stored["recipe"] == jq.Recipe(**format_2.SMOOTHED)
    assert str(loaded["report"]) == str(stored["report"])
    assert stored["row"].channel_snr == stored["report"][-1].channel_snr > 0


@pytest.mark.thorough
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_stored_model_has_a_report(name, stored):
    (fn, x, *_), model = FUNCTIONS[name], stored["models"][name]
    rows = jq.report(fn, model, W, x)
    assert {row.name for row in rows} <= {layer.name for layer in model.layers}
    assert np.nanmin([row.snr for row in rows]) > 20
    if name == "encoder":
        assert str(rows) == str(stored["report"])


@pytest.mark.thorough
def test_checkpoints_open_with_a_new_template_or_through_the_migration(stored):
    templates = format_2.checkpoints(format_2.make_things())
    # These have other layers than a new conversion, as docs/storage.md says.
    for group in "scales", "models":
        templates["orbax_others"][f"{group}-first_kinds"] = stored[group]["first_kinds"]
    defaults, others = jax.tree.map(np.zeros_like, templates).values()
    restored = restore("orbax_defaults", defaults)
    restored |= jq.migrate_checkpoint(restore("orbax_others"), others)
    assert len(restored) == sum(len(stored[group]) for group in GROUPS)
    for key, tree in restored.items():
        check(*key.split("-"), tree)


def test_a_recipe_serves_as_the_template_of_scales(stored):
    arrays = restore("orbax_defaults") | restore("orbax_others")
    recipes = {name: jq.Recipe(**recipe) for name, (_, _, recipe, _) in FUNCTIONS.items()}
    restored = jq.migrate_checkpoint({name: arrays[f"scales-{name}"] for name in recipes}, recipes)
    jax.tree.map(assert_same, restored, stored["scales"])


def test_the_migration_refuses_another_tree():
    arrays, weights = restore("orbax_others"), format_2.make_weights()
    with pytest.raises(ValueError, match="at values, the template has .* but the checkpoint"):
        jq.migrate_checkpoint(arrays["weights-joint"], weights["bfloat16"])
    with pytest.raises(ValueError, match="the template lacks extra"):
        jq.migrate_checkpoint(arrays["weights-joint"] | {"extra": np.ones(1)}, weights["joint"])


def test_the_exported_program(stored):
    program = jax.export.deserialize(bytearray((FOLDER / "newer_targets.exported").read_bytes()))
    first = jax.export.deserialize(
        bytearray((FOLDER.parent / "format_1/every_target.exported").read_bytes())
    )
    used = re.findall(r"@(jaxquant_\w+)", program.mlir_module() + first.mlir_module())
    assert len(set(used)) > 20
    assert set(used) <= set(jq.custom_calls())
    # One of its models was not stored, and a new calibration may differ from it in a last bit.
    argument = format_2.program_argument(stored)
    results = program.call(argument)
    jax.tree.map(assert_same, results[2], argument["wide"](format_2.X))
    start = len(jax.tree.leaves(results[:2]))
    for index, array in enumerate(jax.tree.leaves(results)):
        if index not in range(start, start + 3):
            assert_same(array, EXPECTED[f"newer_targets/{index}"])
