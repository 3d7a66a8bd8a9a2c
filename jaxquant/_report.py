"""`report`, which takes a Model or packed weights."""

from collections.abc import Callable
from typing import Any

from jaxquant._convert.reporting import report_layers
from jaxquant._graph.model import Model
from jaxquant._tracing.functions import check_function
from jaxquant._weights.call import flatten_weights
from jaxquant._weights.reporting import report_weights
from jaxquant._weights.views.of_weights import Packed

_ABSENT: Any = object()


def report(fn: Callable[..., Any], model: Any, weights: Any, x: Any = _ABSENT, *args: Any) -> Any:
    """Shows where quantization loses accuracy, on the input `x`. The result prints as a table.

    For a Model, each row compares a layer with the value that `fn` itself has there. For packed
    weights, each row has one weight's bits and the error of its products.

    Args:
        fn: The float function.
        model: What `convert` or `quantize_weights` made of it.
        weights: The float weights.
        x: Its input.
        *args: For packed weights, its further arguments.
    """
    check_function(fn)
    inputs = () if x is _ABSENT else (x, *args)
    if isinstance(model, Model):
        if len(inputs) != 1:
            raise TypeError(f"for a Model, report takes one input x, got {len(inputs)}")
        return report_layers(fn, model, weights, x)
    if not any(isinstance(leaf, Packed) for leaf in flatten_weights(model)[1]):
        raise TypeError(
            f"model must be a Model, or hold packed weights, got {type(model).__name__}; "
            "the float weights come after it"
        )
    return report_weights(fn, model, weights, *inputs)
