"""Makes the names of layers unique."""

import collections
import itertools
from collections.abc import Container, Iterable


def unused_name(name: str, taken: Container[str]) -> str:
    """Returns `name`, or the first of "name_1", "name_2" and so on that is not taken."""
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def unique_names(stems: Iterable[str]) -> list[str]:
    """Makes names unique, also among the keys of the scales. A final "#" becomes a number."""
    counts, taken, names = collections.Counter[str](), set[str](), []
    for stem in stems:
        name = unused_name(stem[:-1] + str(counts[stem]) if stem.endswith("#") else stem, taken)
        counts[stem] += 1
        taken |= {name, f"{name}/weights", f"{name}/float"}
        names.append(name)
    return names
