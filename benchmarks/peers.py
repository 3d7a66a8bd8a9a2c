"""Other libraries as contenders, with as many threads as XLA has."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper

import jaxquant as jq
from benchmarks.timing import THREADS
from tests.support import litert

torch.set_num_threads(THREADS)
warnings.filterwarnings("ignore", "torch.quantize_per_tensor.* deprecated")


def onnx_runtime(
    nodes: list[Any], inputs: dict[str, np.ndarray], **constants: Any
) -> Callable[[], np.ndarray]:
    """Runs `nodes` for the last one's first output."""
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda: session.run(None, inputs)[0]


def saved(model: jq.Model) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        jq.tflite.save(model, path := Path(folder, "model.tflite"))
        return path.read_bytes()


def lite_rt(model: bytes, *inputs: np.ndarray, threads: int = THREADS) -> Callable[[], np.ndarray]:
    """With XNNPACK. Its inputs are set once and its output is a view, so nothing is copied."""
    interpreter = litert.interpreter(model, *inputs, threads=threads)
    output = interpreter.tensor(interpreter.get_output_details()[0]["index"])
    return lambda: interpreter.invoke() or output()
