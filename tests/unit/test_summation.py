"""How a finding on a dot tells cut operands from a short accumulator, and rounding from truncation."""

import numpy as np
import pytest

from opdiff.cases.stream import Stream
from opdiff.report.words import circumstances
from tests.unit.judging import changed, held
from tests.unit.test_judge_sums import dot, normal_operands

ROUNDINGS = {"rounded": np.rint, "truncated": np.trunc}


def kept(values, bits, rounding):
    mantissa, exponent = np.frexp(values)
    return np.ldexp(ROUNDINGS[rounding](np.ldexp(mantissa, bits)), exponent - bits)


def said(left, right, result):
    (fault,) = dot(left, right, result).faults
    return circumstances(fault), fault.bits_kept


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("spread", [np.positive, np.abs], ids=["both signs", "one sign"])
@pytest.mark.parametrize(("bits", "format"), [(11, "TF32"), (8, "bfloat16")])
def test_cut_operands(rounding, spread, bits, format):
    left, right = map(spread, normal_operands(128))
    result = (kept(left, bits, rounding) * kept(right, bits, rounding)).sum(-1)
    assert said(left, right, result) == (f"operands {rounding} to {bits} bits, as in {format}", bits)


def test_one_cut_operand():
    left, right = normal_operands(64)
    result = (left * kept(right, 8, "rounded")).sum(-1)
    assert said(left, right, result)[0] == "operand 1 rounded to 8 bits, as in bfloat16"


def accumulated(terms, bits, rounding):
    total = np.zeros(len(terms))
    for term in terms.T:
        total = kept(total + term, bits, rounding)
    return total


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("dtype", "bits"), [("float8_e4m3fn", 14), ("float32", 11), ("bfloat16", 8)])
def test_a_short_accumulator(rounding, dtype, bits):
    left, right = held(Stream("dot", 32).normal((2, 2000, 32)), dtype)
    result = accumulated(left * right, bits, rounding)
    assert said(left, right, result) == (f"a short accumulator, {rounding} to {bits} bits", None)


def test_a_short_accumulator_that_leaves_most_sums_exact():
    left, right = held(Stream("dot", 8).normal((2, 2000, 8)), "float8_e5m2")
    result = accumulated(left * right, 12, "truncated")
    assert np.mean(result == (left * right).sum(-1)) > 0.5
    assert said(left, right, result)[0] == "a short accumulator, truncated to 12 bits"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda terms: terms[:, :-1].sum(-1),
        lambda terms: terms.sum(-1) * 1.001,
        lambda terms: changed(terms.sum(-1), 3, 5.0),
    ],
    ids=["a dropped term", "a factor", "one element"],
)
def test_other_faults_get_neither_reason(wrong):
    left, right = normal_operands(128)
    assert said(left, right, wrong(left * right))[0] == ""
