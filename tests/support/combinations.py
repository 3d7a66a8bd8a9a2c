"""Thins out the grids that stacked `parametrize` marks make, since each case compiles a program."""

import collections
import random


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def rows_of(item):
    """Identifies the row that this case takes from each of its test's marks."""
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        # Values may be unhashable or arrays, but the cases of one row share the very objects.
        yield tuple((name, id(item.callspec.params[name])) for name in names)


def covering(items):
    """Few of the items, among which each test has each row of each mark on each back end."""
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0], parameters_of(item).get("backend")].append(item)
    kept = set()
    for test, cases in tests.items():
        random.Random(str(test)).shuffle(cases)  # so back ends get different combinations
        unseen = {case: {test, *rows_of(case)} for case in cases}
        while unseen[best := max(unseen, key=lambda case: len(unseen[case]))]:
            kept.add(best)
            unseen = {case: rows - unseen[best] for case, rows in unseen.items()}
    return [item for item in items if item in kept]
