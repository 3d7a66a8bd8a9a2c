"""Saves a Model as ONNX, checks the file, and runs it in ONNX Runtime's default session."""

import collections

import jax
import numpy as np
import onnx
import onnxruntime

import jaxquant as jq


class Saved:
    def __init__(self, model, folder):
        jq.onnx.save(model, path := folder / "model.onnx")
        onnx.checker.check_model(path, full_check=True)
        self.path, self.graph = path, onnx.load(path).graph
        assert {node.domain for node in self.graph.node} == {""}
        self.session = onnxruntime.InferenceSession(path)

    def __call__(self, *inputs):
        names = (x.name for x in self.session.get_inputs())
        given = map(np.asarray, jax.tree.leaves(inputs))
        return self.session.run(None, dict(zip(names, given, strict=True)))

    def operators(self):
        """Counts those that the runtime runs, once it has fused what it can."""
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = f"{self.path}.optimized", 3
        onnxruntime.InferenceSession(self.path, options)
        graph = onnx.load(options.optimized_model_filepath, format="protobuf").graph
        return collections.Counter(node.op_type for node in graph.node)


def steps_apart(found, result):
    """The distance of each of the runtime's floats from a Model's QArray, in quantization steps."""
    assert found.shape == result.shape
    return np.rint(abs(found - np.asarray(result.dequantize())) / np.asarray(result.scale))
