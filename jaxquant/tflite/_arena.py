"""Finds the size of the arena, which is all the memory that Micro uses for a model."""

import importlib.util
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxquant.tflite._flatbuffer import Subgraph, Tensor

_ALIGNMENT = 16
# These are the sizes of Micro's own records on a 64-bit machine, rounded up.
_FIXED_BYTES, _OPERATOR_BYTES, _TENSOR_BYTES = 2048, 320, 96
_PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")


class Arena(NamedTuple):
    size: int  # for the reference kernels
    is_measured: bool
    for_cmsis_nn: int  # an estimate of what the kernels of CMSIS-NN need beyond that


def _aligned(size: float) -> int:
    return -(-int(size) // _ALIGNMENT) * _ALIGNMENT


def _bytes(tensor: Tensor) -> int:
    width = {"resource": 4, "int4": 1}.get(tensor.dtype) or np.dtype(tensor.dtype).itemsize
    return _aligned(math.prod(tensor.shape) * width)


def _estimate(graph: Subgraph) -> int:
    """Estimates the arena as the peak size of the live tensors, plus Micro's own records."""
    count, spans = len(graph.operators), {index: [0, 0] for index in graph.inputs}
    alive, lasting = np.zeros(count + 2, np.int64), 0
    for place, operator in enumerate(graph.operators):
        tensors = [
            graph.tensors[index] for index in (*operator.inputs, *operator.outputs) if index >= 0
        ]
        for index in (*operator.inputs, *operator.outputs):
            if index >= 0 and not graph.tensors[index].data:
                spans.setdefault(index, [place, place])[1] = place
        scratch = sum(_bytes(tensor) for tensor in tensors if tensor.dtype == "int4")
        if operator.name in ("TRANSPOSE_CONV", "MEAN", "SUM"):
            scratch += 8 * math.prod(tensors[-1].shape)
        elif operator.name == "BATCH_MATMUL":
            lasting += sum(map(_bytes, tensors[:2]))
        elif operator.name == "ASSIGN_VARIABLE":
            lasting += _bytes(tensors[1]) + _OPERATOR_BYTES
        elif operator.name == "SOFTMAX" and tensors[0].dtype == "int16":
            lasting += 2 * _aligned(2 * 513)
        if operator.name in _PRODUCTS:
            lasting += 12 * tensors[-1].shape[-1]
        alive[place : place + 2] += scratch, -scratch
    for index, (first, last) in spans.items():
        alive[first] += _bytes(graph.tensors[index])
        alive[count if index in graph.outputs else last + 1] -= _bytes(graph.tensors[index])
    records = _FIXED_BYTES + _OPERATOR_BYTES * count + _TENSOR_BYTES * len(graph.tensors)
    return _aligned(1.25 * alive.cumsum().max() + lasting + records)  # Placing them leaves gaps.


def _for_cmsis_nn(graph: Subgraph) -> int:
    """Estimates the bytes of CMSIS-NN's im2col buffers and per-channel sums of weights."""
    scratch, sums = 0, 0
    for operator in graph.operators:
        if operator.name in _PRODUCTS:
            w, y = graph.tensors[operator.inputs[1]], graph.tensors[operator.outputs[0]]
            sums += _aligned(4 * y.shape[-1])
            scratch = max(scratch, 8 * math.prod(w.shape[1:]) if len(w.shape) == 4 else 0)
        elif operator.name == "AVERAGE_POOL_2D":
            scratch = max(scratch, 4 * graph.tensors[operator.outputs[0]].shape[-1])
    return _aligned(scratch + sums)


def arena_for(graph: Subgraph, content: bytes) -> Arena:
    """Measures the arena if the package tflite-micro is installed, and otherwise estimates it."""
    estimate = _estimate(graph)
    if importlib.util.find_spec("tflite_micro") is None:
        return Arena(estimate, False, _for_cmsis_nn(graph))
    probe = [sys.executable, "-P", str(Path(__file__).with_name("_arena_probe.py")), str(estimate)]
    ran = subprocess.run(probe, input=content, capture_output=True, check=False)
    if ran.returncode:
        said = " ".join(ran.stderr.decode(errors="replace").splitlines()[-2:])
        raise ValueError(f"tflite-micro cannot prepare this model: {said}")
    return Arena(int(ran.stdout.split()[-1]), True, _for_cmsis_nn(graph))
