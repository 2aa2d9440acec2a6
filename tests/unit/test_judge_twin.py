"""The array code against the scalar twin."""

import math
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

from opdiff.cases.dtypes import DTYPES, FLOATS, SIGNED_FLOATS
from opdiff.cases.points import special_values
from opdiff.cases.stream import Stream
from opdiff.judge.elements import CAUSE, assess, nearest_to
from opdiff.judge.oracle import PointwiseOracle
from opdiff.judge.truth import Rule, Truth
from opdiff.settings import Tolerance
from tests.unit import scalar_twin as twin

COUNT = 600


def pairs(dtype):
    """Truths between the format's values, with results a few steps off; and all pairs of special values."""
    stream, reach = Stream("twin", dtype.name), int(2 * Tolerance().for_bits(dtype.bits))
    special = special_values(dtype)
    centres = np.concatenate([dtype.from_bits(stream.bits((COUNT,))), stream.pick(special, (COUNT,))])
    steps = dtype.spacing(centres)
    truths = centres + steps * stream.integers(centres.shape, -8 * reach, 8 * reach) / 8
    results = dtype.round(truths + steps * stream.integers(centres.shape, -reach, reach + 1))
    truths = np.concatenate([truths, np.repeat(special, len(special))])
    results = np.concatenate([results, np.tile(special, len(special))])
    return results, truths


@pytest.fixture(autouse=True)
def quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", SIGNED_FLOATS)
def test_causes_equal_the_twin(name):
    dtype, form = DTYPES[name], twin.FORMATS[name]
    results, truths = pairs(dtype)
    codes = assess(results, Truth(truths, rule=Rule.ELEMENTWISE), dtype, Tolerance()).code
    causes = [CAUSE.get(code) for code in codes.tolist()]
    for result, truth, cause in zip(results.tolist(), truths.tolist(), causes, strict=True):
        assert cause == twin.cause(result, truth, form, Tolerance().for_bits(dtype.bits)), (result, truth)
    assert {None, "accuracy"} <= set(causes)


@pytest.mark.parametrize("name", FLOATS)
def test_ulp_errors_equal_the_twin(name):
    dtype, form = DTYPES[name], twin.FORMATS[name]
    results, truths = pairs(dtype)
    errors = assess(results, Truth(truths, rule=Rule.ELEMENTWISE), dtype, Tolerance()).ulp
    measured = (np.abs(truths) < dtype.largest) & (np.abs(results) < dtype.largest) & np.isfinite(errors)
    assert measured.sum() > COUNT / 2
    for result, truth, error in zip(results[measured], truths[measured], errors[measured], strict=True):
        assert error == pytest.approx(float(twin.ulp_error(result, truth, form)), rel=1e-12), (result, truth)


@pytest.mark.parametrize("name", SIGNED_FLOATS)
def test_only_the_nearest_value_is_correctly_rounded(name):
    dtype, form = DTYPES[name], twin.FORMATS[name]
    results, truths = pairs(dtype)
    codes = assess(results, Truth(truths, rule=Rule.ROUNDED), dtype, Tolerance()).code
    for result, truth, code in zip(results.tolist(), truths.tolist(), codes, strict=True):
        assert (code == 0) == (repr(result) == repr(float(twin.nearest(truth, form)))), (result, truth)


def on_mpfr(function, dtype, *operands):
    screen = PointwiseOracle(
        operands, [dtype] * len(operands), lambda some: Truth(function(*some), rule=Rule.ELEMENTWISE)
    )
    return screen.on_mpfr(function, dtype).truth(np.arange(len(operands[0])))


def test_float64_errors_are_measured_from_the_unrounded_truth():
    dtype, stream = DTYPES["float64"], Stream("quotients")
    left, right = stream.binades((200,), -540, 500), stream.binades((200,), -500, 540)
    results = left / right + stream.integers((200,), -3, 4) * dtype.spacing(left / right)
    errors = assess(results, on_mpfr(lambda x, y: x / y, dtype, left, right), dtype, Tolerance()).ulp
    for x, y, result, error in zip(left, right, results, errors, strict=True):
        expected = twin.ulp_error(result, Fraction(x) / Fraction(y), twin.FORMATS["float64"])
        assert error == pytest.approx(float(expected), abs=1e-12)


def test_a_truth_just_under_a_power_of_two_has_the_smaller_spacing():
    dtype = DTYPES["float64"]
    truth = on_mpfr(lambda x, y: x - y, dtype, np.array([1.0]), np.array([2.0**-90]))
    assert assess(np.array([1 - 3 * 2.0**-53]), truth, dtype, Tolerance()).ulp[0] == pytest.approx(3)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("side", [1, 0, -1])
def test_a_truth_beside_a_tie_is_not_rounded_twice(name, side):
    dtype = DTYPES[name]
    ties, nudges = 1 + np.array([1, 3]) * dtype.roundoff, np.full(2, side * 2.0**-100)
    expected = [twin.nearest(Fraction(tie) + Fraction(nudges[0]), twin.FORMATS[name]) for tie in ties]
    assert nearest_to(on_mpfr(lambda x, y: x + y, dtype, ties, nudges), dtype).tolist() == expected


@pytest.mark.parametrize("name", ["float64", "float32", "float16"])
def test_the_twin_rounds_as_mpfr_does(name):
    stream, form = Stream("mpfr", name), twin.FORMATS[name]
    for value in stream.binades(
        (200,), form.least_exponent - form.precision - 2, math.frexp(form.largest)[1]
    ):
        third = Fraction(value) * 4 / 3
        with gmpy2.ieee(DTYPES[name].bits):
            assert twin.nearest(third, form) == float(
                gmpy2.mpfr(gmpy2.mpq(third.numerator, third.denominator))
            )
