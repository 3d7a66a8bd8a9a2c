"""What users stored with the first release opens, and gives the bits that it gave then."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxquant  # noqa: F401 (registers the types in the programs' signatures)

HERE = Path(__file__).parent
TARGETS = """binary dequantize extent fake_quantize fake_quantize_gradient look_up output_stage pool
    product quantize quantize_dynamic requantize resize softmax sum"""


@pytest.mark.parametrize("sort", ["pickles", "checkpoint_and_programs", "tflite"])
@pytest.mark.thorough
def test_it_opens_in_a_fresh_process(sort):
    path = os.pathsep.join(map(str, [HERE, HERE.parent / "support", *filter(None, sys.path)]))
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(
        [sys.executable, HERE / "open_format_1.py", sort],
        env=os.environ | settings | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert done.stdout == "equal\n"


def test_the_stored_program_uses_every_target():
    program = jax.export.deserialize(
        bytearray((HERE / "format_1/every_target.exported").read_bytes())
    )
    assert set(re.findall(r"@jaxquant_(\w+)_v1", program.mlir_module())) == set(TARGETS.split())
