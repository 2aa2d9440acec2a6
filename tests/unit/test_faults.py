"""A fault is data, which its JSON keeps whole and its words keep as far as they say it."""

import gc
import weakref

import numpy as np
import pytest

from opdiff.cases import DTYPES
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Question, Rule, Summary
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation
from opdiff.report import words
from opdiff.report.migration import fault_of

LARGE = np.r_[np.ones(9), np.nan, np.inf, -np.inf].reshape(3, 4)
FAULTS = [
    Fault(
        Cause.ZERO_SIGN, Blame.BOTH, inputs=(complex(-0.0, -0.0), np.inf), true_value=complex(np.nan, 1e-300)
    ),
    Fault(Cause.VALUE, Blame.SUBJECT, inputs=(2**64 - 1, True), subject_value=-(2**63), true_value=False),
    Fault(Cause.NAN, Blame.SUBJECT, operands=(Summary.of(LARGE),), outputs=2, output=1, draw=3, index=(0, 2)),
    Fault(
        Cause.INF,
        Blame.NEITHER,
        operands=tuple(map(Summary.of, (np.ones(0), np.ones(()), np.ones(2)))),
        draw=0,
    ),
    Fault(Cause.SHAPE, Blame.BASELINE, subject_value=("2x3", "scalar"), true_value=("7",), label="Q R = A"),
    Fault(Cause.ERROR, Blame.BOTH, errors={"subject": "TypeError: x", "baseline": "KeyError: 'y'"}),
    Fault(Cause.UNSTABLE, Blame.SUBJECT, reason="other batch", facts={"size": 1, "rows": 8}, draw=0, batch=1),
    Fault(Cause.INF, Blame.NEITHER, reason="stops being finite", diagnosis=Diagnosis.FORMULA),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_comes_back_from_its_json_and_from_its_stored_words(fault):
    assert repr(Fault.from_json(fault.to_json())) == repr(fault)
    assert words.cell(fault_of(words.cell(fault))) == words.cell(fault)


def test_the_words_of_a_fault_in_a_large_operand():
    cell = words.cell(FAULTS[2])
    assert cell["worst_input"] == "3x4 values, one NaN at 9, 2 infinite"
    assert cell["detail"] == "output 1, draw 3, element [0, 2]"


@pytest.mark.parametrize("pointwise", [True, False])
def test_judging_frees_its_arrays_without_the_garbage_collector(pointwise):
    x = np.ones((1, 9), np.float32)
    result = np.zeros_like(x)
    alive = weakref.ref(result)
    gc.disable()
    try:
        assert judge(
            Expectation(DTYPES["float32"], Rule.EXACT, np.abs, pointwise), [x], [[result]], Question()
        ).faults
        del result
        assert alive() is None
    finally:
        gc.enable()
