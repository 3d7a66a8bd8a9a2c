"""`save_sources` writes C++ that compiles, with a model and an arena on which Micro runs."""

import re
import subprocess
import sys

import litert
import numpy as np
import pytest
from every_kind import CASES, W
from networks import calibrate, mlp, mlp_weights, normal
from samples import assert_same

import jaxquant as jq

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
pytestmark = pytest.mark.usefixtures("lenient", "on_cpu")

# Micro's headers are in no package, so this one has the declarations that the sources use.
RESOLVER = """
#include <cstdio>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define TF_LITE_ENSURE_STATUS(call) if ((call) != kTfLiteOk) return kTfLiteError
#define ADDS(name) TfLiteStatus Add##name() { return add(#name); }
namespace tflite {
template <unsigned kCount>
struct MicroMutableOpResolver {
  unsigned left = kCount;
  TfLiteStatus add(const char* name) { return fprintf(stderr, "%s ", name), TfLiteStatus(!left--); }
  ADDS(AssignVariable) ADDS(CallOnce) ADDS(FullyConnected) ADDS(ReadVariable) ADDS(VarHandle)
  ADDS(Add) ADDS(Conv2D) ADDS(DepthwiseConv2D) ADDS(Mul) ADDS(Reshape)
};
}
"""
PROGRAM = """
#include "model_9_cafe_x_y_data.h"
using namespace model_9_cafe_x_y_data;
int main() {
  OpResolver resolver;
  static_assert(kVariableCount == 1 && input_a_b::kSize == 12 && input_a_b_1::kIndex == 1);
  static_assert(sizeof(output_class::Type) == 1);
  if (RegisterOps(resolver) || resolver.left || reinterpret_cast<uintptr_t>(kModel) % 16) return 1;
  fprintf(stderr, "%a %d", input_a_b::kScale, input_a_b::kZeroPoint);
  fwrite(kModel, 1, kModelSize, stdout);
}
"""


def arena_of(header):
    return int(re.search(r"kArenaSize = (\d+) \+ \d+;", header.read_text())[1])


def test_the_sources_compile_and_hold_the_model(tmp_path):
    def fn(w, x):
        h = mlp(w, x["a */ b\n\\"]) + x["a-b"] + x["h"] / 4
        return {"class": h, "next": h}

    w, x = mlp_weights(), {"a */ b\n\\": normal(9, 12), "a-b": normal(9, 5), "h": normal(9, 5)}
    recipe = jq.Recipe(state={"h": "next"})
    scales = jq.calibrate(fn, w, [x] * 8, recipe=recipe, target="micro")
    model = jq.convert(fn, scales, w, {k: v[:1] for k, v in x.items()})
    jq.tflite.save_sources(model, str(folder := tmp_path / "new" / "folder"), name='9 café/../x"y')
    assert sorted(path.name for path in folder.iterdir()) == [
        "model_9_cafe_x_y_data.cc",
        "model_9_cafe_x_y_data.h",
    ]

    (headers := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (headers / "micro_mutable_op_resolver.h").write_text("#pragma once" + RESOLVER)
    (folder / "main.cc").write_text(PROGRAM)
    flags = "-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{tmp_path}", "-o", tmp_path / "main"
    subprocess.run(["c++", *flags, *folder.glob("*.cc")], check=True)
    ran = subprocess.run(tmp_path / "main", capture_output=True, check=True)
    *added, scale, zero_point = ran.stderr.decode().split()
    assert {name.upper() for name in added} == {
        name.replace("_", "") for name, _ in litert.operators(ran.stdout)
    }
    params = model.inputs[0].params
    assert (float.fromhex(scale), int(zero_point)) == (params.scale, params.zero_point)

    given = [
        np.asarray(jq.quantize(a[:1], y.params).values)
        for y, a in zip(model.inputs, x.values(), strict=False)
    ]
    micro = runtime.Interpreter.from_bytes(
        ran.stdout, arena_size=arena_of(folder / "model_9_cafe_x_y_data.h")
    )
    for index, codes in enumerate(given):
        micro.set_input(codes, index)
    micro.invoke()
    assert_same(micro.get_output(0), model(*given).values)


@pytest.mark.parametrize(
    "name",
    [
        "mobile",
        pytest.param("u-net", marks=pytest.mark.thorough),
        pytest.param("recurrent", marks=pytest.mark.thorough),
    ],
)
def test_the_arena_is_measured_or_else_estimated(name, tmp_path, monkeypatch):
    fn, x = CASES[name]
    model = jq.convert(
        fn,
        calibrate(fn, W, x, recipe=jq.Recipe(activations=8, min_snr=0), target="micro"),
        W,
        x[:1],
    )
    jq.tflite.save(model, tmp_path / "model.tflite")
    jq.tflite.save_sources(model, tmp_path)
    measured = arena_of(header := tmp_path / "model_data.h")
    assert "was measured" in header.read_text()
    runtime.Interpreter.from_file(tmp_path / "model.tflite", arena_size=measured).invoke()
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(tmp_path / "model.tflite", arena_size=measured - 16)

    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    jq.tflite.save_sources(model, tmp_path)
    assert "is an estimate. Install" in header.read_text()
    assert measured <= arena_of(header) < 4 * measured


def test_what_is_refused(tmp_path):
    w, x = mlp_weights(), normal(9, 12)
    model = jq.convert(mlp, calibrate(mlp, w, x), w, x)
    with pytest.raises(ValueError, match="got the target 'reference'.*target=\"micro\""):
        jq.tflite.save_sources(model, tmp_path / "new")
    with pytest.raises(TypeError, match="name must be a str"):
        jq.tflite.save_sources(model, tmp_path / "new", name=3)
    assert not list(tmp_path.iterdir())


def test_names_stay_apart_and_hide_no_header_of_the_c_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    w, x = mlp_weights(), normal(9, 12)
    model = jq.convert(mlp, calibrate(mlp, w, x, target="micro"), w, x)
    for name in "\u6a21", "\u8bed", "string":
        jq.tflite.save_sources(model, tmp_path, name=name)
    headers = sorted(path.stem for path in tmp_path.glob("*.h"))
    assert headers == ["string_data", "u6a21_data", "u8bed_data"]
