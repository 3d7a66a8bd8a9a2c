"""Builds small .tflite models, and runs any in LiteRT. It shares no code with the library."""

import os
import pickle
import subprocess
import sys

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

ACTIVATIONS = {None: 0, "relu": 1, (-1, 1): 2, "relu6": 3}
TARGETS = ("reference", "xnnpack", "micro")
PADDINGS = {"SAME": 0, "VALID": 1}


def _filled(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys(), (kind, fields.keys())
    vars(made).update(fields)
    return made


class Builder:
    """Tensors are indices. `params` is anything with a scale and a zero point."""

    def __init__(self):
        self.graph = _filled("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model = _filled(
            "Model", version=3, subgraphs=[self.graph], operatorCodes=[], buffers=[schema.BufferT()]
        )

    def tensor(self, shape, dtype, params=None, **fields):
        if params is not None:
            scale = np.asarray(params.scale, np.float32)
            zero_point = np.asarray(params.zero_point).astype(np.int64)
            fields["quantization"] = _filled(
                "QuantizationParameters",
                scale=scale.ravel(),
                zeroPoint=np.broadcast_to(zero_point, scale.shape).ravel(),
                quantizedDimension=int(np.argmax(scale.shape or [1])),
            )
        kind = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        name = f"t{len(self.graph.tensors)}"
        self.graph.tensors.append(_filled("Tensor", shape=shape, type=kind, name=name, **fields))
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype, params=None):
        self.graph.inputs.append(self.tensor(shape, dtype, params))
        return self.graph.inputs[-1]

    def constant(self, values, params=None):
        values = np.asarray(values)
        self.model.buffers.append(_filled("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
        return self.tensor(values.shape, values.dtype, params, buffer=len(self.model.buffers) - 1)

    def operator(self, name, inputs, output, options=None, intermediates=None, **fields):
        """Adds an operator with options of the named kind, and returns `output`."""
        code = getattr(schema.BuiltinOperator, name)
        self.model.operatorCodes.append(
            _filled(
                "OperatorCode",
                builtinCode=code,
                deprecatedBuiltinCode=min(code, 127),
                version=1 + (name == "BROADCAST_TO"),
            )
        )
        operator = _filled(
            "Operator",
            opcodeIndex=len(self.model.operatorCodes) - 1,
            inputs=inputs,
            outputs=np.int32(output).ravel().tolist(),
            intermediates=intermediates,
        )
        if options is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = _filled(f"{options}Options", **fields)
        self.graph.operators.append(operator)
        return output

    def finish(self, *outputs):
        self.graph.outputs = outputs
        return _packed(self.model)


class Affine:
    def __init__(self, scale, zero_point=0):
        self.scale, self.zero_point = scale, zero_point


def one_operator(name, inputs, to, options=None, *, constants=(), shape=(), **fields):
    """A model of QArray `inputs`, then constants, each an array or (array, params)."""
    model = Builder()
    operands = [model.input(q.shape, q.qtype.dtype, q) for q in inputs]
    operands += [
        model.constant(*c) if isinstance(c, tuple) else model.constant(c) for c in constants
    ]
    output = model.tensor(shape, to.qtype.dtype, to)
    return model.finish(model.operator(name, operands, output, options, **fields))


def layer(x, w, bias, to, shape, groups=1, activation=None, **window):
    """A dense layer for (K, N) weights, and a convolution for HWIO ones."""
    fields = {"fusedActivationFunction": ACTIVATIONS[activation]}
    is_depthwise = groups > 1 and w.shape[-2] == 1
    name, options, order = "FULLY_CONNECTED", "FullyConnected", (1, 0)
    if w.ndim == 4:
        name, options, order = "CONV_2D", "Conv2D", (3, 0, 1, 2)
        fields["padding"] = PADDINGS[window.get("padding", "SAME")]
        fields["strideH"], fields["strideW"] = window.get("strides", (1, 1))
        fields["dilationHFactor"], fields["dilationWFactor"] = window.get("dilation", (1, 1))
    if is_depthwise:
        name, options, order = "DEPTHWISE_CONV_2D", "DepthwiseConv2D", (2, 0, 1, 3)
        fields["depthMultiplier"] = w.shape[-1] // groups
    values, *parameters = (np.transpose(a, order) for a in (w.values, w.scale, w.zero_point))
    bias_params = Affine(np.ravel(x.scale) * np.ravel(w.scale))
    constants = [(values, Affine(*parameters)), (bias, bias_params)]
    return one_operator(name, [x], to, options, constants=constants, shape=shape, **fields)


def interpreter(model, *inputs, threads=None):
    """With `threads`, it uses XNNPACK. Otherwise it uses the reference kernels, and keeps all."""
    options = {
        "experimental_op_resolver_type": OpResolverType.BUILTIN_REF,
        "experimental_preserve_all_tensors": True,
    }
    made = Interpreter(model_content=model, **({"num_threads": threads} if threads else options))
    for details, values in zip(made.get_input_details(), inputs, strict=True):
        if np.shape(values) != tuple(details["shape"]):
            made.resize_tensor_input(details["index"], np.shape(values), strict=True)
    made.allocate_tensors()
    for details, values in zip(made.get_input_details(), inputs, strict=True):
        made.set_tensor(details["index"], np.asarray(values))
    made.invoke()
    return made


def run(model, *inputs):
    """The reference kernels' output, or a tuple of several."""
    made = interpreter(model, *inputs)
    outputs = tuple(made.get_tensor(details["index"]) for details in made.get_output_details())
    return outputs[0] if len(outputs) == 1 else outputs


class Runtime:
    """The runtime of a target. A call gives a list of outputs, and keeps a model's state."""

    def __init__(self, model, target):
        self._model, self._target, self._made = model, target, None
        self._outputs = range(schema.Model.GetRootAs(model).Subgraphs(0).OutputsLength())

    def __call__(self, *inputs):
        if self._target == "micro":
            return self._in_micro(inputs)
        if self._made is None:
            self._made = interpreter(self._model, *inputs, threads=self._target == "xnnpack" and 1)
        else:
            for details, values in zip(self._made.get_input_details(), inputs, strict=True):
                self._made.set_tensor(details["index"], np.asarray(values))
            self._made.invoke()
        return [self._made.get_tensor(each["index"]) for each in self._made.get_output_details()]

    def _in_micro(self, inputs):
        if self._made is None:
            import pytest  # which the benchmarks do without

            runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
            self._made = runtime.Interpreter.from_bytes(self._model, arena_size=2**25)
        for index, values in enumerate(inputs):
            self._made.set_input(np.ascontiguousarray(values), index)
        self._made.invoke()
        return [self._made.get_output(index).copy() for index in self._outputs]


def with_shapes(model, *inputs):
    """Micro needs the shape of each tensor, which LiteRT works out for itself."""
    made, parsed = interpreter(model, *inputs), schema.ModelT.InitFromPackedBuf(model)
    tensors = parsed.subgraphs[0].tensors
    for details in made.get_tensor_details()[: len(tensors)]:
        tensors[details["index"]].shape = details["shape"]
    return _packed(parsed)


def operators(model):
    """The name and the version of each kind of operator in it."""
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    return {
        (names[c.builtinCode], c.version)
        for c in schema.ModelT.InitFromPackedBuf(model).operatorCodes
    }


def listed(model):
    """Each operator of the main graph: its name, its version, its options, and its tensors."""
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    parsed = schema.ModelT.InitFromPackedBuf(model)
    graph = parsed.subgraphs[0]
    for operator in graph.operators:
        code = parsed.operatorCodes[operator.opcodeIndex]
        tensors = [graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0]
        yield names[code.builtinCode], code.version, operator.builtinOptions, tensors


def _packed(parsed):
    builder = flatbuffers.Builder()
    builder.Finish(parsed.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def resized(model, batch):
    """For a model whose tensors all have a batch of 1 in front."""
    parsed = schema.ModelT.InitFromPackedBuf(model)
    graph = parsed.subgraphs[0]
    for index in [*graph.inputs, *(operator.outputs[0] for operator in graph.operators)]:
        graph.tensors[index].shape = [batch, *graph.tensors[index].shape[1:]]
    for operator in graph.operators:
        code = parsed.operatorCodes[operator.opcodeIndex]
        if code.deprecatedBuiltinCode == schema.BuiltinOperator.RESHAPE:
            sizes = np.int32(graph.tensors[operator.outputs[0]].shape)
            parsed.buffers[graph.tensors[operator.inputs[1]].buffer].data = sizes.view(np.uint8)
    return _packed(parsed)


def repaired(model):
    """LiteRT refuses a vector that names a quantized dimension other than 0."""
    parsed = schema.ModelT.InitFromPackedBuf(model)
    for tensor in parsed.subgraphs[0].tensors:
        if tensor.quantization is not None and np.size(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    return _packed(parsed)


def all_tensors(model, *inputs):
    """By name. LiteRT crashes under qemu, so there HOST_PYTHON names a Python to run it in."""
    if python := os.environ.get("HOST_PYTHON"):
        given = pickle.dumps((model, *inputs))
        return pickle.loads(subprocess.check_output([python, __file__], input=given, env={}))
    made = interpreter(model, *inputs)
    graph = schema.Model.GetRootAs(model).Subgraphs(0)
    computed = [graph.Operators(i).Outputs(0) for i in range(graph.OperatorsLength())]
    indices = [*graph.InputsAsNumpy().tolist(), *computed]
    return {graph.Tensors(i).Name().decode(): made.get_tensor(i) for i in indices}


if __name__ == "__main__":
    pickle.dump(all_tensors(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
