"""Names for layers."""

import collections
import itertools
from collections.abc import Container, Iterable


def unused_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def unique_names(wishes: Iterable[str]) -> list[str]:
    """A wish that ends in "#" gets a number. No name is also a key of another layer's scales."""
    counts, taken, names = collections.Counter[str](), set[str](), []
    for wish in wishes:
        name = unused_name(wish[:-1] + str(counts[wish]) if wish.endswith("#") else wish, taken)
        counts[wish] += 1
        taken |= {name, f"{name}/weights", f"{name}/float"}
        names.append(name)
    return names
