"""Wrong programs meant to slip through, and right ones meant to draw a false finding.

A language model wrote and labelled them without sight of opdiff.
"""

import inspect

import pytest

import opdiff
from opdiff.testing import assert_matches
from tests.answers import right, wrong

# opdiff cannot judge an output that is missing, or what a callback computes, and must say so.
UNCHECKED = (
    wrong.port_dataclass_lacks_auxiliary_loss,
    wrong.gradient_callback_rule_has_wrong_factor,
    wrong.model_callback_cancels_on_the_host,
)
VERDICTS = {"kernel": "mismatch", "port": "port", "gradient": "derivative", "model": "formula"}


def cases(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return [pytest.param(one, id=name) for name, one in functions if name.partition("_")[0] in VERDICTS]


def verdicts(case):
    kind, args, keywords = case()
    if kind == "explain":
        return set(opdiff.explain(*args, **keywords)["verdict"].to_pylist())
    try:
        assert_matches(*args, **keywords)
    except AssertionError:
        return {"mismatch"}
    return set()


@pytest.mark.parametrize("case", cases(wrong))
def test_a_wrong_program_is_reported(case):
    assert verdicts(case) == {"unchecked" if case in UNCHECKED else VERDICTS[case.__name__.partition("_")[0]]}


@pytest.mark.parametrize("case", cases(right))
def test_a_right_program_is_quiet(case):
    assert verdicts(case) == set()
