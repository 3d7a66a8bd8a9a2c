"""Writes a Model as the C++ files that a firmware with TensorFlow Lite Micro needs."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from jaxquant._exporting.simplify import check_model, file_keys
from jaxquant._graph.files import as_path, write_atomically
from jaxquant._graph.model import Model
from jaxquant._graph.names import unused_name
from jaxquant._graph.target import TARGETS
from jaxquant._types.arguments import require_instance
from jaxquant.tflite._arena import Arena, arena_for
from jaxquant.tflite._flatbuffer import Subgraph, Tensor, pack
from jaxquant.tflite._save import graphs_of

_LINE_BYTES = 16
# The resolver's methods have their operators' names in another case, except for these.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}
_TYPES = {"float32": "float", "bool": "bool"}

_HEADER = """\
// A model for TensorFlow Lite Micro. jaxquant wrote this file.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

namespace {namespace} {{

// Pass it to tflite::GetModel.
constexpr size_t kModelSize = {size};
alignas(16) extern const unsigned char kModel[kModelSize];

// The arena must be aligned to 16 bytes.
// {arena_source}
// The second number is an estimate of what the kernels of CMSIS-NN add.
constexpr size_t kArenaSize = {arena.size} + {arena.for_cmsis_nn};

// If it is not 0, the interpreter needs tflite::MicroResourceVariables for so many.
constexpr int kVariableCount = {variables};

using OpResolver = tflite::MicroMutableOpResolver<{operators}>;
TfLiteStatus RegisterOps(OpResolver& resolver);

// Each input and output has its index in the interpreter, its type and its number of elements.
// The real number of a code is scale * (code - zero point).
{tensors}
}}  // namespace {namespace}
"""
_SOURCE = """\
// A model for TensorFlow Lite Micro. jaxquant wrote this file.
#include "{namespace}.h"

namespace {namespace} {{

TfLiteStatus RegisterOps(OpResolver& resolver) {{
{calls}
  return kTfLiteOk;
}}

alignas(16) const unsigned char kModel[kModelSize] = {{
{data}
}};

}}  // namespace {namespace}
"""


def save_sources(
    model: Model, folder: str | os.PathLike[str], *, name: str = "model", fused_lstm: bool = False
) -> None:
    """Writes the header and the C++ source that a firmware with TensorFlow Lite Micro needs.

    They have the model as an aligned array, an operator resolver with just its operators, the size
    of the arena, and constants for each input and output. The arena is measured if the package
    tflite-micro is installed, and otherwise marked as an estimate.

    Args:
        model: A model whose target is "micro".
        folder: It is made if it does not exist.
        name: With "_data" after it, it names the two files and their namespace. It is made a valid
            identifier.
        fused_lstm: Whether an LSTM for Micro stays one operator. That is far smaller, but with
            CMSIS-NN its state does not last from one call to the next.

    Raises:
        ValueError: If Micro cannot run a layer, which the message names.
    """
    check_model(model)
    require_instance("name", name, str)
    place, stem = as_path(folder), _identifier(name) or "model"
    namespace = f"{'model_' if stem[0].isdigit() else ''}{stem}_data"
    if not TARGETS[model.target].may_use_cmsis_nn:
        others = " or ".join(f'target="{x.name}"' for x in TARGETS.values() if x.may_use_cmsis_nn)
        raise ValueError(
            f"model must be for a microcontroller, got the target {model.target!r}; calibrate, "
            f"convert or load it with {others}"
        )
    (main, start), keys = graphs_of(model, fused_lstm), file_keys(model)
    content = pack(main, start, keys, None)
    operators = sorted(
        {operator.name for operator in main.operators + (start.operators if start else [])}
    )
    arena = arena_for(main, content)
    header = _HEADER.format(
        namespace=namespace,
        size=len(content),
        arena=arena,
        arena_source=_source_of(arena),
        variables=sum(operator.name == "VAR_HANDLE" for operator in main.operators),
        operators=max(len(operators), 1),
        tensors="".join(_constants(main, keys[1], keys[2])),
    )
    methods = (_METHODS.get(each, each.title().replace("_", "")) for each in operators)
    lines = (content[i : i + _LINE_BYTES] for i in range(0, len(content), _LINE_BYTES))
    source = _SOURCE.format(
        namespace=namespace,
        calls="\n".join(f"  TF_LITE_ENSURE_STATUS(resolver.Add{method}());" for method in methods),
        data="\n".join(f"    0x{line.hex(' ').replace(' ', ', 0x')}," for line in lines),
    )
    place.mkdir(parents=True, exist_ok=True)
    write_atomically(place / f"{namespace}.cc", source.encode())
    write_atomically(place / f"{namespace}.h", header.encode())


def _identifier(text: str) -> str:
    """Returns the text's letters and digits in ASCII, with one "_" for what lies between them."""
    plain = "".join(x for x in unicodedata.normalize("NFKD", text) if not unicodedata.combining(x))
    spelled = "".join(f"u{ord(x):04x}" if x.isalnum() and not x.isascii() else x for x in plain)
    return "_".join(re.findall("[A-Za-z0-9]+", spelled))


def _source_of(arena: Arena) -> str:
    if arena.is_measured:
        return "The first number was measured with the reference kernels of tflite-micro."
    return "The first number is an estimate. Install tflite-micro to have it measured."


def _constants(graph: Subgraph, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[str]:
    """Yields a struct for each input and output, such as `input_audio` for the key "audio"."""
    taken: set[str] = set()
    for role, keys, indices in ("input", inputs, graph.inputs), ("output", outputs, graph.outputs):
        for place, (key, index) in enumerate(zip(keys, indices, strict=True)):
            own = _identifier(key)
            is_prefixed = own == role or own.startswith(f"{role}_")
            taken.add(name := unused_name(own if is_prefixed else f"{role}_{own or place}", taken))
            yield f"struct {name} {{\n{''.join(_members(graph.tensors[index], place))}}};\n"


def _members(tensor: Tensor, place: int) -> Iterator[str]:
    yield f"  using Type = {_TYPES.get(tensor.dtype, f'{tensor.dtype}_t')};\n"
    yield f"  static constexpr int kIndex = {place};\n"
    shape = list(tensor.shape)
    yield f"  static constexpr size_t kSize = {math.prod(shape)};  // {shape}\n"
    if tensor.quantization is not None:
        yield f"  static constexpr float kScale = {tensor.scale:.8e}f;\n"
        zero_point = np.frombuffer(tensor.quantization[1], np.int64)[0]
        yield f"  static constexpr int kZeroPoint = {zero_point};\n"
