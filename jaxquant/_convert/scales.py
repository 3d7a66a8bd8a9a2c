"""Reads and writes the dict of scales. No other module knows how its keys are made.

The keys are a stored format, which docs/recipes.md lists.
"""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any

from jaxquant._convert.graph import NodeGraph
from jaxquant._convert.nodes import Node
from jaxquant._graph.names import unused_name
from jaxquant._graph.target import DEFAULT_TARGET, as_target
from jaxquant._primitives.checks import check_params
from jaxquant._recipe.options import Options, options_of, with_options
from jaxquant._types.qparams import QParams, Shape

Scales = Mapping[str, QParams]


@dataclasses.dataclass
class Choice:
    """What the scales hold for one node.

    Attributes:
        result: The parameters of its result. For a kind with a fixed range, only the width counts.
        weights: The parameters of its weights. In float it may have none, and keep float weights.
        in_float: Whether it runs in float. `result` then serves the integer layers after it.
        is_dynamic: Whether, running in float, it quantizes its input for a product of integers.
        takes_floats: Whether it is an input that holds floats, even if only integer layers read it.
        result_factors: The numbers by which equalization divides the channels of its result.
        input_factors: The numbers by which its weights are multiplied, to undo that division.
        correction: The correction of its bias, stored as a scale times each channel's zero point.
        narrow: The choice for its 16-bit result in 8 bits, for the layers that read 8 bits.
        smoothed: The choice for its smoothed copy, whose channels are divided by the `factors`.
    """

    result: QParams | None = None
    weights: QParams | None = None
    in_float: bool = False
    narrow: "Choice | None" = None
    smoothed: "Choice | None" = None
    factors: QParams | None = None
    is_dynamic: bool = False
    takes_floats: bool = False
    result_factors: QParams | None = None
    input_factors: QParams | None = None
    correction: QParams | None = None

    @property
    def result_suffix(self) -> str | None:
        """Returns what follows the node's name in the key of its result, which tells its form."""
        has_floats = self.in_float or self.takes_floats
        return "dynamic" if self.is_dynamic else "float" if has_floats else None


# These fields of a Choice have entries under their own names.
_ADJUSTMENTS = "result_factors", "input_factors", "correction"
Choices = dict[str, Choice]  # There is one for each node, by its name.


def is_measured(node: Node) -> bool:
    """Returns whether the node's result has a range of its own, at least when it runs in float."""
    has_own = node.holds_ids or not node.keeps_params
    return node.is_real and node.has_scale and has_own and node.pixels is None


def is_in_float(node: Node, is_asked: bool) -> bool:
    """Returns a node's `Choice.in_float`, given whether a recipe or a mask asks for float."""
    has_one_form = node.kind in ("input", "constant") or node.is_plain or not is_measured(node)
    return not has_one_form and (is_asked or node.kind in ("float", "result") or node.holds_ids)


def needs_result(node: Node, in_float: bool) -> bool:
    """Returns whether the scales must hold parameters for the node's result."""
    return is_measured(node) and (in_float or node.record.result_params == "own")


def derived_name(node: Node, suffix: str, names: Container[str]) -> str:
    """Returns a name for an entry or a layer that belongs to the node, unused by `names`."""
    return unused_name(f"{node.name}/{suffix}", names)


def write_scales(graph: NodeGraph, choices: Choices) -> dict[str, QParams]:
    entries: dict[str, QParams | None] = {}
    for node in graph.nodes:
        choice, key = choices[node.name], functools.partial(derived_name, node, names=choices)
        entries[key(choice.result_suffix) if choice.result_suffix else node.name] = choice.result
        entries[key("weights")], entries[key("smoothing")] = choice.weights, choice.factors
        for suffix, derived in ("smoothed", choice.smoothed), ("narrow", choice.narrow):
            entries[key(suffix)] = derived.result if derived else None
        entries |= {key(field): getattr(choice, field) for field in _ADJUSTMENTS}
    return with_options({key: x for key, x in entries.items() if x is not None}, graph.options)


def read_scales(graph: NodeGraph, scales: Scales) -> tuple[Choices, list[str]]:
    """Returns the choices, and a phrase for any entries that are missing, extra or misshapen."""
    names, left = {node.name for node in graph.nodes}, with_options(scales, Options())
    choices: Choices = {}
    missing, problems = list[str](), list[str]()

    def take(key: str, *shapes: Shape) -> QParams | None:
        if (params := left.pop(key, None)) is None:
            missing.append(key)
        elif not {params.scale.shape, params.zero_point.shape} <= {(), *shapes}:
            wanted = " or ".join(map(str, [(), *shapes]))
            problems.append(f"have shape {params.scale.shape} for {key}, where {wanted} fits")
        return params

    for node in graph.nodes:
        key = functools.partial(derived_name, node, names=names)
        is_dynamic = node.record.has_weights and key("dynamic") in left
        in_float = is_in_float(node, is_dynamic or key("float") in left)
        choices[node.name] = choice = Choice(in_float=in_float, is_dynamic=is_dynamic)
        choice.takes_floats = node.kind == "input" and key("float") in left
        if needs_result(node, choice.in_float) or (is_measured(node) and node.name in left):
            choice.result = take(key(choice.result_suffix) if choice.result_suffix else node.name)
        if node.record.has_weights and (is_dynamic or not in_float or key("weights") in left):
            size = getattr(left.get(key("weights")), "block_size", None) if is_dynamic else None
            blocks = [(node.weights_shape[0] // size, node.shape[-1])] if size else []
            choice.weights = take(key("weights"), node.shape[-1:], *blocks)
        elif node.kind == "embedding" and in_float and key("weights") in left:
            choice.weights = left.pop(key("weights"))
        for field in _ADJUSTMENTS:
            if node.constants and key(field) in left:
                tensor = node.inputs[0] if field == "input_factors" and node.inputs else node
                setattr(choice, field, take(key(field), tensor.shape[-1:]))
        if key("smoothing") in left:
            choice.factors = take(key("smoothing"), node.shape[-1:])
            choice.smoothed = Choice(take(key("smoothed")))
        if key("narrow") in left:
            choice.narrow = Choice(take(key("narrow")))
    if left:
        problems.insert(0, f"have {', '.join(map(str, left))}, which fn has not")
    if missing:
        problems.insert(0, f"lack {', '.join(missing)}")
    return choices, problems


def check_scales(scales: Any) -> dict[str, QParams]:
    if not isinstance(scales, Mapping):
        came = type(scales).__name__
        raise TypeError(f"scales must be the dict that calibrate gives, got {came}")
    for name, params in scales.items():
        try:
            check_params(f"scales[{name!r}]", params)
        except ValueError as error:
            raise ValueError(f"scales[{name!r}]: {error}") from None
    return dict(scales)


def target_of(scales: Scales, stated: Any) -> str:
    """Returns the name of the target that a caller states, or else that of the scales."""
    return as_target(options_of(scales).target or DEFAULT_TARGET if stated is None else stated).name
