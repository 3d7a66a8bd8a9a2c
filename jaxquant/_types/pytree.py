"""The base of the library's immutable pytrees."""

import base64
import functools
import json
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxquant._types.arguments import is_concrete
from jaxquant._types.stored import Stored, rebuild, upgraded


class Pytree(Stored):
    """Registers a subclass with `jax.tree` and `jax.export`.

    The names in `_leaves` and `_static` are a stored format: checkpoints, pickles and exported
    programs hold them. A static field that comes later goes last, and `_legacy` gives it a value in
    what was stored without it.
    """

    _leaves: ClassVar[tuple[str, ...]]
    _static: ClassVar[tuple[str, ...]]
    _typed_leaf: ClassVar[int] = 0  # The index of the leaf whose key ends in `_type_name()`.
    # Whether an instance caches its flattened form. A model passes hundreds of weights to each
    # call, and flattening them then runs no Python.
    _is_long_lived: ClassVar[bool] = False
    _get_fields: ClassVar["operator.itemgetter[Any]"]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._get_fields = operator.itemgetter(*cls._leaves, *cls._static)
        jax.tree_util.register_pytree_with_keys(
            cls,
            cls._flatten_with_keys,
            cls._unflatten,
            operator.attrgetter("_flat") if cls._is_long_lived else cls._flatten,
        )
        register_for_export(cls, cls._upgraded)

    @classmethod
    def _upgraded(cls, static: tuple[Any, ...]) -> tuple[Any, ...]:
        fields = upgraded(cls.__name__, dict(zip(cls._static, static, strict=False)))
        return tuple(fields[name] for name in cls._static)

    def _to_fields(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._leaves + self._static}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        return cls._unchecked(**fields)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(upgraded(type(self).__name__, fields))

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        """Makes an instance without the checks of `__init__`, so its leaves may be any objects."""
        instance = object.__new__(cls)
        vars(instance).update(fields)
        return instance

    def _replace(self, **fields: Any) -> Self:
        return self._unchecked(**(self._to_fields() | fields))

    def _flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # Every jitted call comes here for each argument, so it has no loop in Python.
        fields, count = self._get_fields(self.__dict__), len(self._leaves)
        return fields[:count], fields[count:]

    _flat = functools.cached_property(_flatten)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        (leaves, static), keys = self._flatten(), list(self._leaves)
        if name := self._type_name():
            keys[self._typed_leaf] += f"_{name}"
        return list(zip(map(jax.tree_util.GetAttrKey, keys), leaves, strict=True)), static

    def _type_name(self) -> str | None:
        """Names what the leaves mean, unless that is the default.

        Orbax stores only keys and arrays, and takes all else from a template. With this name in a
        key, it refuses a template of another type.
        """
        return None

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        instance = object.__new__(cls)
        vars(instance).update(zip(cls._leaves + cls._static, (*leaves, *static), strict=True))
        return instance

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable; make a new one to set {name}")


def register_for_export(cls: type, complete: Callable[[Any], Any] = tuple) -> None:
    """Lets exported programs take and return `cls`.

    `complete` brings the static data of an earlier release's program up to date.
    """
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxquant.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static, default=_to_json).encode(),
        deserialize_auxdata=lambda text: complete(
            _with_tuples(json.loads(text, object_hook=_from_json))
        ),
    )


def _to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"type": "bytes", "base64": base64.b64encode(value).decode()}
    _, (name, fields) = value.__reduce_ex__(0)  # what refuses to be pickled says why
    return {"type": name, **fields}


def _from_json(fields: dict[str, Any]) -> Any:
    name = fields.pop("type", "QType")  # the only type in the first release's programs
    if name == "bytes":
        return base64.b64decode(fields["base64"])
    return rebuild(name, {key: _with_tuples(value) for key, value in fields.items()})


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def summarize(leaf: Any, squeeze: bool = False) -> str:
    """Formats a leaf for a repr: a few numbers in full, and otherwise the dtype and shape."""
    if not isinstance(leaf, jax.Array | np.ndarray):
        return repr(leaf)
    if leaf.size > 8 or not is_concrete(leaf):
        return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"
    values = np.asarray(leaf)
    text = np.array2string(
        values.squeeze() if squeeze and leaf.size == 1 else values,
        separator=", ",
        formatter={"all": lambda number: str(number).removesuffix(".0")},
    )
    return " ".join(text.split())
