"""Maps a Model's flat inputs and results to and from the pytrees of its function."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from jaxquant._graph.names import unique_names
from jaxquant._recipe.options import Options
from jaxquant._types.pytree import register_for_export
from jaxquant._types.stored import Stored

INPUT = "input"  # an input's layer is named after its path in the argument, under this root
DEFAULT_SIGNATURE = "serving_default"
Path = tuple[str | int, ...]
Keys = tuple[str, ...]


def match_inputs(names: Sequence[str], arguments: Sequence[Any]) -> Sequence[Any]:
    """Returns what the arguments of a call hold for each of the input layers `names`."""
    if len(arguments) == len(names) and not any(map(_children, arguments)):
        return arguments
    argument = arguments[0] if len(arguments) == 1 else tuple(arguments)
    # The inputs of a file that another converter wrote have no root.
    wanted = [name if name.split("/")[0] == INPUT else f"{INPUT}/{name}" for name in names]
    ends = {*wanted} - {INPUT} if len(arguments) != 1 else {*wanted}
    paths, leaves, keyed = zip(*_walk(argument, INPUT, ends, False), strict=True)
    for keys in wanted, [f"{INPUT}/{name}" for name in names]:
        if (found := dict(zip(unique_names(paths), leaves, strict=True))).keys() == set(keys):
            return [found[key] for key in keys] if any(keyed) else leaves
    listed = argument if isinstance(argument, tuple | list) and len(names) > 1 else arguments
    has_keys = any(
        name.startswith(f"{INPUT}/") and not input_key(name)[:1].isdigit() for name in names
    )
    # A named tuple is a plain one to a model whose function had no keys.
    if not any(keyed) or not (has_keys or any(isinstance(x, Mapping) for x in (argument, *listed))):
        if len(listed) == len(names):
            return listed
        raise TypeError(f"this model takes the inputs {list(names)}, got {len(listed)} arguments")
    fit, came = (list(map(input_key, group)) for group in (wanted, paths))
    if fit == [INPUT]:
        raise TypeError(f"the input of this model must be one array, got the keys {came}")
    raise ValueError(f"the input of this model must have the keys {fit}, got {came}")


def by_paths(names: Sequence[str], arguments: Sequence[Any]) -> list[Any] | None:
    """Returns the arguments' leaves for the input layers `names`, if they have just those paths."""
    argument = arguments[0] if len(arguments) == 1 else tuple(arguments)
    found = {path: leaf for path, leaf, _ in _walk(argument, INPUT, {*names}, False)}
    return [found[name] for name in names] if found.keys() == {*names} else None


def _walk(node: Any, path: str, wanted: set[str], is_keyed: bool) -> Iterator[Any]:
    """Yields each leaf's path, the leaf, and whether a key and not only positions lead to it."""
    children = _children(node)
    if not children or (path in wanted and isinstance(node, list | tuple)):
        yield path, node, is_keyed
        return
    is_keyed |= type(node) not in (tuple, list)
    for key, child in children:
        yield from _walk(child, f"{path}/{key}", wanted, is_keyed)


def _children(node: Any) -> list[tuple[Any, Any]]:
    """Returns the key and value of each child. An array or a list of numbers has no children."""
    if hasattr(node, "__array__"):
        return []
    if isinstance(node, list) and all(isinstance(x, int | float) for x in node):
        return []
    if isinstance(node, Mapping):
        pairs = list(node.items())
    else:
        flat = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        pairs = [(jax.tree_util.keystr(path, simple=True), child) for path, child in flat if path]
    return [(key, child) for key, child in pairs if child is not None]


@dataclasses.dataclass(frozen=True)
class FileExtras(Stored):
    """What a .tflite file has beside the graph of its Model, for `tflite.save` to write again.

    Attributes:
        metadata: The name and the bytes of each entry.
        appended: The name and the bytes of each file in its zip archive, such as labels.
        original: The whole file, if it has further graphs or signatures.
        variables: The container and the name of each variable that the graph uses, after the name
            of its state layer. That is empty for a variable that the graph only writes.
    """

    description: str
    metadata: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)
    appended: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)
    original: bytes | None = dataclasses.field(repr=False)
    variables: tuple[tuple[str, str, str], ...] = ()


@dataclasses.dataclass(frozen=True)
class Signature(Stored):
    """What a Model keeps of its function. Only `paths` affect a call, so only they are compared.

    Attributes:
        paths: The path of each result in what the function gave, or none if that had no keys.
        file_keys: What a .tflite file calls the function, each input and each result.
        options: Those with which the function was converted, if they are known.
        factors: The name of each equalized tensor, with the factors that divide its channels.
        extras: The rest of the file that it was loaded from.
    """

    paths: tuple[Path, ...] = ()
    file_keys: tuple[str, Keys, Keys] | None = dataclasses.field(default=None, compare=False)
    options: Options | None = dataclasses.field(default=None, compare=False)
    factors: tuple[tuple[str, tuple[float, ...]], ...] = dataclasses.field(
        default=(), compare=False
    )
    extras: FileExtras | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        structure: Any,
        results: Sequence[int],
        inputs: Sequence[str],
        options: Options | None,
        factors: Any,
    ) -> Self:
        """Describes a function, of whose results the model gives those with these indices."""
        paths = list(map(_paths(structure).__getitem__, results))
        has_keys = len(paths) > 1 and isinstance(paths[0][0], DictKey | GetAttrKey)
        plain = tuple(tuple(map(_plain_key, path)) for path in paths)
        keys = tuple(input_key(name) for name in inputs), tuple(map(_result_key, plain))
        return cls(plain if has_keys else (), (DEFAULT_SIGNATURE, *keys), options, factors)


def _paths(structure: Any) -> list[Any]:
    numbered = structure.unflatten(range(structure.num_leaves))
    return [path for path, _ in jax.tree.leaves_with_path(numbered)]


def result_names(structure: Any) -> list[str]:
    """Returns what a message calls each result of a function, by the function's own keys."""
    keys = result_paths(structure)
    return [
        f"the result {key if key.isdigit() else repr(key)}" if key else "the result" for key in keys
    ]


def result_paths(structure: Any) -> list[str]:
    """Returns the keys that lead to each result of a function, joined by "/"."""
    return ["/".join(str(_plain_key(key)) for key in path) for path in _paths(structure)]


def input_key(name: str) -> str:
    """Returns the key of an input in `fn`'s argument, given the name of its layer."""
    return name.removeprefix(f"{INPUT}/")


def _result_key(path: Path) -> str:
    is_counted = not path or isinstance(path[0], int)
    return ("output_" if is_counted else "") + "/".join(map(str, path or [0]))


def _plain_key(entry: Any) -> str | int:
    key: Any = entry.key if isinstance(entry, DictKey) else getattr(entry, "idx", None)
    return key if type(key) in (str, int) else jax.tree_util.keystr((entry,), simple=True)


class Results(tuple[Any, ...], Stored):
    """A tuple of results, which the function's keys index too. An integer is a position."""

    _paths: tuple[Path, ...]

    def __new__(cls, values: Iterable[Any], paths: Sequence[Path]) -> Self:
        results = super().__new__(cls, values)
        results._paths = tuple(paths)
        return results

    def keys(self) -> list[str | int]:
        return list(dict.fromkeys(path[0] for path in self._paths))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self:
            raise KeyError(f"the key of a result must be one of {self.keys()}, got {key!r}")
        return _nested(list(zip(self._paths, self, strict=True)))[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(name)
        return self[name]

    def __contains__(self, item: object) -> bool:
        return item in self.keys() if isinstance(item, str) else super().__contains__(item)

    def _to_fields(self) -> dict[str, Any]:
        return {"values": tuple(self), "paths": self._paths}


def _nested(pairs: list[tuple[Path, Any]]) -> Any:
    """Nests the values by their paths in dicts, or in tuples where the keys are 0, 1 and so on."""
    if not pairs[0][0]:
        return pairs[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in pairs))
    parts = [_nested([(path[1:], y) for path, y in pairs if path[0] == key]) for key in keys]
    return tuple(parts) if keys == list(range(len(keys))) else dict(zip(keys, parts, strict=True))


jax.tree_util.register_pytree_with_keys(
    Results,
    lambda results: ([(SequenceKey(i), y) for i, y in enumerate(results)], results._paths),
    lambda paths, values: Results(values, paths),
    lambda results: (tuple(results), results._paths),
)
register_for_export(Results)
