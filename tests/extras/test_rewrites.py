"""Rewrites with one mistake each, and right ones. A language model wrote and labelled them.

Those of `parts` were written to develop the matching, and the others without sight of opdiff.
"""

import inspect

import pytest

from tests.answers import (
    more_rewrites_right,
    more_rewrites_wrong,
    parts_right,
    parts_wrong,
    rewrites_right,
    rewrites_wrong,
    serving_right,
    serving_wrong,
)
from tests.explaining import at, places, rows
from tests.pairs import ANOTHER_LINE, assert_lines

MISSED = set()


def cases(*modules):
    for module in modules:
        for name, one in inspect.getmembers(module, inspect.isfunction):
            if one.__module__ == module.__name__ and not name.startswith("_"):
                name = f"{module.__name__.rpartition('.')[2].rpartition('_')[0]}.{name}"
                yield pytest.param(one, id=name, marks=[ANOTHER_LINE] * (name in MISSED))


def findings(case):
    (fn, args), baseline = case()
    return rows(fn, *args, baseline=baseline)


@pytest.mark.parametrize("case", list(cases(rewrites_wrong, more_rewrites_wrong, serving_wrong, parts_wrong)))
def test_a_mistake_is_found_and_its_line_is_first(case):
    found = [one for one in findings(case) if one["verdict"] != "unchecked"]
    assert found
    assert_lines(places(found)[0] == at(case), places(found))


@pytest.mark.parametrize("case", list(cases(rewrites_right, more_rewrites_right, serving_right, parts_right)))
def test_a_right_rewrite_is_quiet(case):
    assert findings(case) == []
