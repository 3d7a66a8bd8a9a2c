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


def add_other_graphs(model: Any, original: bytes, add_buffer: Callable[[bytes], int]) -> None:
    """Adds them to `model`, a ModelT whose first graph stands for the first of the original."""
    root = schema().Model.GetRootAs(original)
    old = schema().ModelT.InitFromObj(root)
    # The graph that set the first one's variables has been written anew, unless others need it too.
    replaced = _called_by(old.subgraphs[:1]) - _called_by(old.subgraphs[1:])
    kept = [index for index in range(1, len(old.subgraphs)) if index not in replaced]
    places = {0: 0} | {index: place for place, index in enumerate(kept, len(model.subgraphs))}
    codes: dict[int, int] = {}
    for graph in map(old.subgraphs.__getitem__, kept):
        for tensor in graph.tensors or ():
            data = buffer_of(root.Buffers(tensor.buffer), original).tobytes()
            tensor.buffer = add_buffer(data) if data else 0
        for operator in graph.operators or ():
            operator.opcodeIndex = codes.setdefault(
                operator.opcodeIndex, len(model.operatorCodes) + len(codes)
            )
        for options, name in _references(graph):
            setattr(
                options,
                name,
                np.vectorize(lambda i: places.get(i, i), [int])(getattr(options, name)).tolist(),
            )
        model.subgraphs.append(graph)
    model.operatorCodes += [old.operatorCodes[index] for index in codes]

    before, after = old.subgraphs[0], model.subgraphs[0]
    tensors = [
        dict(zip(getattr(before, side), getattr(after, side), strict=False))
        for side in ("inputs", "outputs")
    ]
    written = {signature.signatureKey for signature in model.signatureDefs}
    for signature in old.signatureDefs or ():
        if signature.signatureKey not in written and signature.subgraphIndex in places:
            signature.subgraphIndex = places[signature.subgraphIndex]
            for entries, own in zip((signature.inputs, signature.outputs), tensors, strict=True):
                for entry in entries if entries and not signature.subgraphIndex else ():
                    entry.tensorIndex = own.get(entry.tensorIndex, entry.tensorIndex)
            model.signatureDefs.append(signature)
