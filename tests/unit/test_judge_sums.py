"""The rules that accumulate."""

import numpy as np
import pytest

from opdiff.cases.aggregates import Terms
from opdiff.cases.dtypes import DTYPES, widen
from opdiff.cases.inputs import Operand, make_inputs
from opdiff.cases.stream import Stream
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation
from opdiff.judge.question import Question
from opdiff.judge.truth import NARROW_TERMS, Rule, Truth, magnitudes
from opdiff.report.words import cell
from tests.unit.judging import changed, findings, held, verdict_of


def dot(left, right, *results, promised=None, **options):
    def truth(x, y):
        scale = (magnitudes(x) * magnitudes(y)).sum(-1)
        return Truth((x * y).sum(-1), scale=scale, terms=x.shape[-1], operand_bits=promised)

    return verdict_of(truth, [left, right], *results, rule=Rule.SUM, pointwise=False, **options)


def in_turn(terms):
    return np.add.accumulate(terms, -1)[..., -1]


ORDERS = {
    "forwards": in_turn,
    "backwards": lambda terms: in_turn(terms[..., ::-1]),
    "pairwise": lambda terms: terms.sum(-1),
    "lanes": lambda terms: in_turn(np.stack([in_turn(terms[..., lane::7]) for lane in range(7)], -1)),
    "ascending": lambda terms: in_turn(np.sort(terms)),
    "largest first": lambda terms: in_turn(np.take_along_axis(terms, np.argsort(-np.abs(terms)), -1)),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("length", [7, 100, 4099])
@pytest.mark.parametrize("family", ["normal", "uniform", "wide", "special", "structured"])
def test_a_sum_in_any_order_passes(dtype, length, family):
    operand = Operand((4, length), DTYPES[dtype], Terms(degree=2))
    left, right = make_inputs([operand, operand], family, seed=42)
    for order, add in ORDERS.items():
        with np.errstate(all="ignore"):
            # A long sum needs a float32 accumulator. `test_bounds.py` has the sums that lack one.
            terms = (left * right).astype(
                np.promote_types(dtype, np.float32) if length > NARROW_TERMS else dtype
            )
            result = add(terms).astype(dtype)
            assert findings(dot(widen(left), widen(right), (result,), dtype=dtype)) == [], order


def cut(values, bits):
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(mantissa, bits)), exponent - bits)


def normal_operands(length):
    return held(Stream("dot", length).normal((2, 256, length)))


@pytest.mark.parametrize("length", [8, 128, 1024])
@pytest.mark.parametrize("bits", [11, 8], ids=["tf32", "bfloat16"])
def test_cut_operands_fail_and_the_kept_bits_are_reported(length, bits):
    left, right = normal_operands(length)
    verdict = dot(left, right, (cut(left, bits) * cut(right, bits)).sum(-1), (left * right).sum(-1))
    assert findings(verdict) == [("accuracy", "subject")]
    assert verdict.faults[0].bits_kept == bits


@pytest.mark.parametrize(
    "spread", [np.abs, lambda values: held(values**9)], ids=["one sign", "few large terms"]
)
def test_the_kept_bits_do_not_depend_on_how_errors_average_out(spread):
    left, right = map(spread, normal_operands(128))
    assert dot(left, right, (cut(left, 8) * cut(right, 8)).sum(-1)).faults[0].bits_kept == 8


def test_a_precision_is_held_to_what_it_promises():
    left, right = normal_operands(8)
    for bits, status in ((11, "close"), (8, "diff")):
        assert dot(left, right, (cut(left, bits) * cut(right, bits)).sum(-1), promised=11).status == status


def test_a_dropped_term_fails():
    left, right = normal_operands(4099)
    assert findings(dot(left, right, (left * right)[:, :-1].sum(-1))) == [("accuracy", "subject")]


def test_a_nan_must_come_through_and_stay_in_its_row():
    left, right = normal_operands(8)
    sums = (left * right).sum(-1)
    left = changed(left, (3, 7), np.nan)
    assert findings(dot(left, right, changed(sums, 3, np.nan), sums)) == [("nan", "baseline")]
    assert findings(dot(left, right, changed(sums, [3, 4], np.nan))) == [("nan", "subject")]


def test_the_example_is_the_draw_with_the_fewest_nans():
    draws = np.ones((3, 20), np.float32)
    draws[0, :5] = draws[1, 7] = draws[2, :2] = np.nan
    expectation = Expectation(DTYPES["float32"], Rule.EXACT, np.max)
    (fault,) = judge(expectation, [draws], [[np.ones(3, np.float32)]], Question()).faults
    assert cell(fault)["worst_input"] == "20 values, one NaN at 7"


def test_overflow_in_some_order_is_no_finding():
    ones = np.ones(3)
    assert findings(dot([3e38, 3e38, -3e38], ones, np.inf, 3e38)) == []
    assert findings(dot([1e38, 1e38, -1e38], ones, np.inf, 1e38)) == [("inf", "subject")]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_sum_that_cancels_to_zero_is_still_bound(dtype):
    assert findings(dot([8.0, -8.0], [1.0, 1.0], 1.0, dtype=dtype)) == [("accuracy", "subject")]
    healthy = dot([8.0, -8.0], [1.0, 1.0], 8 * DTYPES[dtype].roundoff, dtype=dtype)
    assert healthy.status == "close"
    assert healthy.figures["subject_ulp"] < 2 / DTYPES[dtype].roundoff


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_residual_is_measured_at_its_norm_and_named_by_its_label(dtype):
    def residual(ulp):
        truth = Truth(0.0, scale=1.0, terms=4, label="orthogonality")
        size = ulp * 2 * DTYPES[dtype].roundoff
        return verdict_of(lambda x: truth, [1.0], size, dtype=dtype, rule=Rule.RESIDUAL, pointwise=False)

    assert (residual(5).status, residual(5).figures["subject_ulp"]) == ("close", 5)
    assert cell(residual(100).faults[0])["detail"].startswith("orthogonality")


def test_a_scale_that_overflows_float64_still_bounds():
    def composite(result):
        options = {"dtype": "float64", "rule": Rule.COMPOSITE, "exact": lambda x: x}
        return verdict_of(lambda x: Truth(x, scale=2 * x), [[1e308]], [result], **options)

    assert findings(composite(np.nextafter(1e308, 0))) == []
    assert findings(composite(np.inf)) == [("inf", "subject")]


def test_the_sign_of_a_zero_sum_is_open():
    assert dot([-0.0], [1.0], 0.0, -0.0).status == "close"


def test_between_jax_runners_only_a_change_of_precision_counts():
    left, right = normal_operands(128)
    terms = (cut(left, 11) * cut(right, 11)).astype(np.float32)
    assert dot(left, right, in_turn(terms), terms.sum(-1), peers=True).status == "close"
    changed_precision = dot(left, right, terms.sum(-1), (left * right).sum(-1), peers=True)
    assert findings(changed_precision) == [("accuracy", "subject")]


def test_a_product_is_bound_relative_to_its_length():
    factors = held(Stream("factors").uniform((16, 100), 0.9, 1.1))

    def product(result):
        def truth(x):
            return Truth(x.prod(-1), terms=x.shape[-1])

        return verdict_of(truth, [factors], result, rule=Rule.PRODUCT, pointwise=False)

    assert product(factors.astype(np.float32).prod(-1)).status == "close"
    assert findings(product(factors.prod(-1) * (1 + 1e-5))) == [("accuracy", "subject")]


def test_factors_are_judged_by_what_is_observed():
    square = np.array([[4.0, 9.0]])

    def roots(*results):
        return verdict_of(
            lambda x: Truth(x, scale=np.abs(x).max()),
            [square],
            *results,
            rule=Rule.RESIDUAL,
            pointwise=False,
            observe=lambda outputs, x: (outputs[0] ** 2).reshape(x.shape),
        )

    assert roots([[2.0, -3.0]], [[-2.0, 3.0]]).status == "close"
    assert findings(roots([[2.0, -3.0]], [[2.0, 3.001]])) == [("accuracy", "baseline")]
    misshapen = roots([[2.0, -3.0]], [[2.0, 3.0, 0.0]])
    assert (findings(misshapen), cell(misshapen.faults[0])["baseline_value"]) == (
        [("shape", "baseline")],
        "1x3",
    )


def test_every_output_is_judged_by_its_own_rule():
    x = held(Stream("outputs").normal((4, 8)))

    def truth(x):
        return Truth(x.sum(-1), scale=np.abs(x).sum(-1), terms=8), Truth(x.argmax(-1), rule=Rule.EXACT)

    outputs = (x.astype(np.float32).sum(-1), x.argmin(-1).astype(np.int32))
    (fault,) = verdict_of(truth, [x], outputs, rule=Rule.SUM, pointwise=False).faults
    assert (fault.cause, cell(fault)["detail"].split(",")[0]) == ("value", "output 1")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_infinite_term_excuses_no_other_result(dtype):
    left, right = np.array([[1, -np.inf, 2]]), np.ones((1, 3))
    assert not findings(dot(left, right, [-np.inf], dtype=dtype))
    assert findings(dot(left, right, [np.nan], dtype=dtype)) == [("nan", "subject")]
    assert findings(dot(left, right, [np.inf], dtype=dtype)) == [("inf", "subject")]
