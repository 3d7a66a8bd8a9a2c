"""Runs a .tflite model in JAX, and compares every layer with LiteRT's reference kernels.

For the person detector of TensorFlow Lite Micro, name its files:

    python examples/inspect_tflite.py person_detect.tflite person.bmp no_person.bmp
"""

import argparse
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import jaxquant as jq


def read_input(path: Path, layer: Any) -> np.ndarray:
    """A .npy file has floats or codes. An image's bytes are taken as the codes."""
    if path.suffix.lower() == ".npy":
        return np.load(path).reshape(layer.shape)
    is_nchw = len(layer.shape) == 4 and layer.shape[-1] > 3
    shape = (*layer.shape[2:], layer.shape[1]) if is_nchw else (*layer.shape[1:], 1)[:3]
    if len(shape) != 3 or layer.dtype not in ("int8", "uint8"):
        raise ValueError(f"the input must be a .npy file for {layer}, got {path}")
    image = Image.open(path).convert("RGB" if shape[2] == 3 else "L").resize(shape[1::-1])
    pixels = np.asarray(image).reshape(shape).view(layer.dtype)
    return (pixels.transpose(2, 0, 1) if is_nchw else pixels).reshape(layer.shape)


def tensors_in_litert(path: Path, x: np.ndarray) -> dict[str, np.ndarray]:
    # LiteRT refuses a vector that names a quantized dimension other than 0, as older files do.
    parsed, builder = schema.ModelT.InitFromPackedBuf(path.read_bytes()), flatbuffers.Builder()
    for tensor in parsed.subgraphs[0].tensors:
        if tensor.quantization is not None and np.size(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    builder.Finish(parsed.Pack(builder), b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    graph = parsed.subgraphs[0]
    computed = [*graph.inputs, *(operator.outputs[0] for operator in graph.operators)]
    return {(graph.tensors[i].name or b"").decode(): interpreter.get_tensor(i) for i in computed}


def inspect(path: Path, model: jq.Model, source: Path) -> None:
    layers = model.intermediates(read_input(source, model.inputs[0]))
    ours = {name: np.asarray(getattr(y, "values", y)) for name, y in layers.items()}
    theirs = tensors_in_litert(path, ours[model.inputs[0].name])
    print(f"\n{source}\n{'elements':>10}{'differ':>8}  layer")
    for name in filter(theirs.__contains__, ours):
        print(f"{ours[name].size:>10,}{(ours[name] != theirs[name]).sum():>8}  {name!r}")
    result = layers[model.outputs[0]]
    scores = np.ravel(result.dequantize() if isinstance(result, jq.QArray) else result)
    print(f"class {scores.argmax()}, with a score of {scores.max():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a full-integer .tflite file with one input")
    parser.add_argument("inputs", type=Path, nargs="+", help="images, or .npy files")
    arguments = parser.parse_args()
    try:
        print(model := jq.tflite.load(arguments.model))
        for source in arguments.inputs:
            inspect(arguments.model, model, source)
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
