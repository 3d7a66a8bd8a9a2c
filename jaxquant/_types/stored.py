"""The base of the types that users store: in pickles, in exported programs and with `save`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

TYPES: dict[str, type["Stored"]] = {}
# `_legacy` adds the functions that bring the stored fields of a type up to date.
UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}


class Stored:
    """Stored as the name of its class and its named fields, so the class can move between modules.

    Those names are a stored format. By default the fields are those of a dataclass.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("jaxquant."):
            TYPES[cls.__name__] = cls

    def _to_fields(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        return cls(**fields)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_stored(self):
            return super().__reduce_ex__(protocol)
        return rebuild, (type(self).__name__, self._to_fields())


def is_stored(value: Any) -> bool:
    """Returns whether `value` is stored by the name of its class. A user's subclass is not."""
    return TYPES.get(type(value).__name__) is type(value)


def upgraded(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored fields of the class `name` as this release expects them."""
    return UPGRADES.get(name, dict)(fields)


def rebuild(name: str, fields: dict[str, Any]) -> Any:
    """Makes an instance from its stored form. Pickles name this function, so it must not move."""
    return TYPES[name]._from_fields(**upgraded(name, fields))
