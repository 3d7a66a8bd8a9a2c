"""The converted model's very numbers, with gradients."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.lax import stop_gradient

from jaxquant._convert.integer_layers import (
    integer_arrays,
    kind_and_options,
    result_params,
    weight_params,
)
from jaxquant._convert.nodes import Node
from jaxquant._convert.plan import analyse
from jaxquant._convert.scales import Scales, check_fit, check_scales
from jaxquant._graph.kinds import KINDS
from jaxquant._graph.kinds.activations import clamp
from jaxquant._graph.layer import compute
from jaxquant._primitives.fake_quantize import fake_quantize
from jaxquant._primitives.quantize import quantize
from jaxquant._runtime.sharding import vary_alike
from jaxquant._tracing.functions import (
    Function,
    arrays_of,
    as_input,
    check_function,
    is_array,
    with_arrays,
)
from jaxquant._tracing.reproducible import with_gradient_of
from jaxquant._types.arguments import as_flag
from jaxquant._types.qarray import QArray


def simulate(fn: Function, scales: Scales, *, strict: bool = False) -> Callable[[Any, Any], Any]:
    """A function like `fn` for quantization-aware training. It runs the integer layers themselves.

    Its float32 result is exactly the dequantized result of `convert` on the same weights. Its
    gradients are straight-through in the weights and the input, and LSQ in `scales`.

    Args:
        fn: As `calibrate` took it.
        scales: What `calibrate` gave. To train them, call `simulate` inside the loss.
        strict: Whether a step that has no integer layer is an error, or runs in float.
    """
    check_function(fn)
    checked, strict = check_scales(scales), as_flag("strict", strict)

    def simulated(weights: Any, x: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(weights)
        others = [_ARRAY if is_array(leaf) else leaf for leaf in leaves]
        key = (_identity(fn), structure, *map(_identity, others))
        static = _Static(key, fn, structure.unflatten(others))
        return _simulate(arrays_of(weights), checked, as_input("x", x), static, strict)

    return simulated


_ARRAY = np.zeros(())  # stands for each array, so that the cache of `jit` holds no weights


@dataclasses.dataclass(frozen=True)
class _Static:
    """What `jit` must compile anew for. It keeps alive the objects whose ids are in its key."""

    key: Hashable
    fn: Function = dataclasses.field(compare=False)
    weights: Any = dataclasses.field(compare=False)


def _identity(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return type(value), value
    is_method = hasattr(value, "__func__")  # made anew by each look-up
    return (id(value.__self__), id(value.__func__)) if is_method else id(value)


class _Tensor(NamedTuple):
    codes: jax.Array
    params: Any  # None for an array of integers that are no codes
    floats: jax.Array  # the same numbers, with gradients


@functools.partial(jax.jit, static_argnums=(3, 4))
def _simulate(arrays: Sequence[Any], scales: Scales, x: Any, static: _Static, strict: bool) -> Any:
    plan = analyse(static.fn, with_arrays(static.weights, arrays), x)
    if strict:
        plan.refuse_floats()
    check_fit(plan, scales)
    constants, found = plan.constants(arrays), {}
    for name, floats in plan.tensors(x).items():
        to = scales.get(name)
        codes = floats if to is None else quantize(*stop_gradient((floats, to))).values
        found[name] = _Tensor(codes, to, floats if to is None else fake_quantize(floats, to))
    for node in plan.nodes[len(found) :]:
        inputs = [found[source.name] for source in node.inputs]
        found[node.name] = _layer(node, constants[node.name], scales, inputs)
    return plan.result({name: tensor.floats for name, tensor in found.items()})


def _layer(node: Node, constants: Any, scales: Scales, inputs: list[_Tensor]) -> _Tensor:
    params, (kind, options) = [x.params for x in inputs], kind_and_options(node, scales)
    arrays = integer_arrays(node, *stop_gradient((constants, scales, params)))
    operands = [(x.codes, stop_gradient(x.params)) for x in inputs]
    (codes,) = compute(arrays, operands, kind=kind, options=tuple(options.items()))
    if (to := result_params(node, scales, params)) is None:
        return _Tensor(codes, None, codes)

    if KINDS[kind].has_weights:
        w = fake_quantize(constants["w"], weight_params(node, constants, scales, params[0]))
        constants = constants | {"w": w}
    floats = node.before_clamp(constants, [x.floats for x in inputs])
    if KINDS[kind].has_weights:
        # The gradient needs to know what is clipped, and the integer sums tell that faster.
        unclamped = options | {"activation": None, "to": np.dtype(np.float32)}
        weights = {name: arrays[name] for name in ("w", "bias")}
        (sums,) = compute(weights, operands, kind=kind, options=tuple(unclamped.items()))
        floats = with_gradient_of(*vary_alike([sums, floats]))
    floats = clamp(floats, node.options.get("activation"))
    if not KINDS[kind].keeps_params:
        floats = fake_quantize(floats, to)
    exact = QArray(codes, arrays["to"]).dequantize()
    return _Tensor(codes, to, with_gradient_of(*vary_alike([exact, floats])))
