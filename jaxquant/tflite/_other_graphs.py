"""Copies the further graphs and signatures of a loaded file into a new one, as they are."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxquant.tflite._file import buffer_of
from jaxquant.tflite._schema import schema


def _references(graph: Any) -> Iterator[tuple[Any, str]]:
    """Yields the options of each operator that calls graphs, with the field that names them."""
    for operator in graph.operators or ():
        for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
            names = (
                name
                for name in vars(options)
                if "subgraph" in name.lower() or name == "calledComputations"
            )
            yield from ((options, name) for name in names if getattr(options, name) is not None)


def _called_by(graphs: list[Any]) -> set[int]:
    fields = (getattr(*pair) for graph in graphs for pair in _references(graph))
    return {index for field in fields for index in np.ravel(field).tolist()}


def _run_before(earlier: Any, graph: Any) -> None:
    """Puts the tensors of one graph into another, and its operators before those of the other."""
    for operator in earlier.operators or ():
        for role in "inputs", "outputs":
            indices = getattr(operator, role)
            if indices is not None:
                setattr(operator, role, [index + len(graph.tensors) for index in indices])
    graph.operators[:0] = earlier.operators or ()
    graph.tensors += earlier.tensors or ()


def add_other_graphs(model: Any, original: bytes, add_buffer: Callable[[bytes], int]) -> None:
    """Adds the original's further graphs and signatures to `model`, which has the first graph."""
    root = schema().Model.GetRootAs(original)
    old = schema().ModelT.InitFromObj(root)
    # The variables must be set only once, so the old graph that does it joins the new one.
    joined = _called_by(old.subgraphs[:1]) if len(model.subgraphs) > 1 else set()
    kept = [index for index in range(1, len(old.subgraphs)) if index not in joined]
    places = {0: 0} | dict.fromkeys(joined, 1)
    places |= {index: place for place, index in enumerate(kept, len(model.subgraphs))}
    codes: dict[int, int] = {}
    for index, graph in enumerate(old.subgraphs[1:], 1):
        for tensor in graph.tensors or ():
            data = buffer_of(root.Buffers(tensor.buffer), original).tobytes()
            tensor.buffer = add_buffer(data) if data else 0
        for operator in graph.operators or ():
            operator.opcodeIndex = codes.setdefault(
                operator.opcodeIndex, len(model.operatorCodes) + len(codes)
            )
        for options, name in _references(graph):
            moved = np.vectorize(lambda i: places.get(i, i), [int])(getattr(options, name))
            setattr(options, name, moved.tolist())
        if index in joined:
            _run_before(graph, model.subgraphs[1])
        else:
            model.subgraphs.append(graph)
    model.operatorCodes += [old.operatorCodes[index] for index in codes]
    _add_signatures(model, old, places)


def _add_signatures(model: Any, old: Any, places: dict[int, int]) -> None:
    """Gives `model` the signatures of `old`, whose graphs have moved to those places."""
    before, after = old.subgraphs[0], model.subgraphs[0]
    signatures = [x for x in old.signatureDefs or () if x.subgraphIndex in places]
    if len(before.inputs) != len(after.inputs):  # The shape of a TRANSPOSE_CONV became a constant.
        signatures = [x for x in signatures if x.subgraphIndex]
    elif signatures:
        model.signatureDefs = []
    for signature in signatures:
        for role in () if signature.subgraphIndex else ("inputs", "outputs"):
            tensors = dict(zip(getattr(before, role), getattr(after, role), strict=True))
            for entry in getattr(signature, role) or ():
                entry.tensorIndex = tensors.get(entry.tensorIndex, entry.tensorIndex)
        signature.subgraphIndex = places[signature.subgraphIndex]
    model.signatureDefs += signatures
