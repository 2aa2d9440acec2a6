"""Causes and blame for elementwise ops."""

import gmpy2
import numpy as np
import pytest

from opdiff.cases.dtypes import DTYPES
from opdiff.judge.truth import Rule, Truth
from opdiff.report.words import cell
from opdiff.settings import Tolerance
from tests.unit.judging import changed, findings, held, moved, verdict_of

X = held(np.linspace(-4, 4, 33))
EXP = held(np.exp(X))
TINY = 2.0**-135


def exp(*results, x=X, **options):
    return verdict_of(np.exp, [x], *results, exact=gmpy2.exp, **options)


def test_the_same_bits_are_exact_and_other_bits_are_close():
    assert exp(EXP, EXP).status == "exact"
    assert exp(moved(EXP, 3, 5), moved(EXP, 3, 5)).status == "exact"
    assert exp(moved(EXP, 3, 5), EXP).status == "close"


def test_alone_only_the_correctly_rounded_result_is_exact():
    assert exp(EXP).status == "exact"
    assert exp(moved(EXP, 3, 1)).status == "close"


def test_any_nan_equals_any_nan():
    nans = np.array([0x7FC00000, 0xFFC00001], np.uint32).view(np.float32)
    verdict = exp((nans,), (nans[::-1],), x=[np.nan, np.nan])
    assert verdict.status == "exact"
    assert verdict.figures["jax_has_nan"] and verdict.figures["torch_has_nan"]
    assert "max_abs_error" not in verdict.figures


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (moved(EXP, 5, 20), "accuracy"),
        (changed(EXP, 5, np.nan), "nan"),
        (changed(EXP, 5, np.inf), "inf"),
        (changed(EXP, 5, 0.0), "accuracy"),
    ],
)
def test_the_wrong_side_is_blamed(wrong, cause):
    assert findings(exp(wrong, EXP)) == findings(exp(wrong)) == [(cause, "subject")]
    assert findings(exp(EXP, wrong)) == [(cause, "baseline")]
    assert findings(exp(wrong, wrong)) == [(cause, "both")]


def test_a_fault_shows_its_worst_element():
    verdict = exp(moved(moved(EXP, 5, 20), 16, 64), EXP)
    (fault,) = verdict.faults
    assert (fault.elements, fault.ulp, fault.excess) == (2, 64, 4)
    assert (cell(fault)["worst_input"], cell(fault)["baseline_value"], cell(fault)["true_value"]) == (
        "0.0",
        "1.0",
        "1.0",
    )
    assert float(cell(fault)["subject_value"]) == 1 + 64 * 2.0**-23
    assert verdict.figures["subject_ulp"] == 64
    assert verdict.figures["baseline_ulp"] <= 0.5
    assert (verdict.status, verdict.figures["all_close"]) == ("diff", False)


def test_sides_that_fail_on_different_elements_are_blamed_apart():
    verdict = exp(moved(EXP, 5, 20), moved(EXP, 6, 20))
    assert findings(verdict) == [("accuracy", "baseline"), ("accuracy", "subject")]


@pytest.mark.parametrize(
    ("dtype", "allowed"),
    [("float64", 16), ("float32", 16), ("bfloat16", 3), ("float16", 3), ("float8_e5m2", 1)],
)
def test_the_tolerance_goes_by_width(dtype, allowed):
    for ulp, status in ((allowed, "close"), (allowed + 1, "diff")):
        assert exp(moved([1.0], 0, ulp, dtype), x=[0.0], dtype=dtype).status == status


def test_the_tolerance_is_settable():
    assert exp(moved(EXP, 5, 20), tolerance=Tolerance(ulp32=32)).status == "close"
    assert exp(moved(EXP, 5, 3), tolerance=Tolerance(ulp32=1)).status == "diff"


def test_there_is_no_absolute_floor():
    assert findings(exp([0.0], x=[-80.0])) == [("accuracy", "subject")]


def test_arithmetic_must_be_correctly_rounded():
    def divide(result):
        return verdict_of(np.divide, [[41.0], [41.0]], result, rule=Rule.ROUNDED, exact=gmpy2.div)

    assert divide([1.0]).status == "exact"
    assert findings(divide([1 - 2.0**-24])) == [("accuracy", "subject")]


def test_a_flipped_zero_is_a_cause_unless_its_sign_is_open():
    assert findings(verdict_of(np.sin, [[-0.0]], [-0.0], [0.0])) == [("zero_sign", "baseline")]
    unsigned = verdict_of(lambda x: Truth(x, signed_zero=False), [[-0.0]], [-0.0], [0.0])
    assert unsigned.status == "close"


def test_leaving_the_range_is_a_cause_even_within_tolerance():
    def tanh(result):
        return verdict_of(lambda x: Truth(np.tanh(x), bounds=(-1, 1)), [[9.0]], result, exact=gmpy2.tanh)

    assert findings(tanh([1 + 2.0**-23])) == [("range", "subject")]
    assert findings(tanh([1 - 2.0**-23])) == []
    assert findings(tanh([1.5])) == [("accuracy", "subject")]


def test_the_room_to_a_bound_is_measured_from_mpfrs_value():
    beyond = 1 + 2.0**-50
    verdict = verdict_of(
        lambda x: Truth(x * 0 + beyond, bounds=(-1, 1)), [[40.0]], [beyond], dtype="float64", exact=gmpy2.tanh
    )
    assert [(fault.cause, cell(fault)["true_value"], fault.slack) for fault in verdict.faults] == [
        ("range", "1.0", 0)
    ]


@pytest.mark.parametrize(
    ("dtype", "truth", "result", "causes"),
    [
        ("float16", 65510, np.inf, []),
        ("float16", 65540, 65504, []),
        ("float16", 65000, np.inf, ["inf"]),
        ("float16", 70000, 65504, ["inf"]),
        ("float16", 70000, -np.inf, ["inf"]),
        ("float8_e4m3fn", 600, np.nan, []),
        ("float8_e4m3fn", 600, 448, ["nan"]),
        ("float4_e2m1fn", 600, 6, []),
    ],
)
def test_overflow_follows_the_format_and_is_free_near_the_threshold(dtype, truth, result, causes):
    verdict = verdict_of(lambda x: x * truth, [[1.0]], [result], dtype=dtype)
    assert [fault.cause for fault in verdict.faults] == causes


def test_flushed_inputs_and_outputs_are_subnormal():
    log = verdict_of(np.log, [[TINY]], [-np.inf], [np.log(TINY)], exact=gmpy2.log)
    assert findings(log) == [("subnormal", "subject")]
    assert findings(exp([0.0], [np.exp(-95.0)], x=[-95.0])) == [("subnormal", "subject")]


def test_a_float64_result_that_is_subnormal_before_rounding_may_be_flushed():
    def multiply(factor):
        operands = [[2.0**-1022], [factor]]
        return verdict_of(np.multiply, operands, [0.0], dtype="float64", rule=Rule.ROUNDED, exact=gmpy2.mul)

    assert findings(multiply(1 - 2.0**-53)) == [("subnormal", "subject")]
    assert findings(multiply(1.0)) == [("accuracy", "subject")]


def test_misrounding_the_least_subnormal_is_not_a_flush():
    def scale(*result):
        return verdict_of(lambda x: x * 2.0**-149, [[0.51, 4.0]], np.array(result), rule=Rule.ROUNDED)

    assert findings(scale(0, 2.0**-147)) == [("accuracy", "subject")]
    assert findings(scale(0.0, 0.0)) == [("subnormal", "subject")]


def test_flushing_does_not_hide_a_real_fault_in_the_same_case():
    x = [-95.0, -96.0, -87.0, 0.0]
    verdict = exp([0.0, 2 * np.exp(-96.0), 0.0, 1.0], np.exp(x), x=x)
    assert {(fault.cause, fault.blame, fault.elements) for fault in verdict.faults} == {
        ("subnormal", "subject", 1),
        ("accuracy", "subject", 2),
    }


def test_a_subnormal_input_does_not_excuse_any_result():
    assert findings(verdict_of(np.log, [[TINY]], [-87.3], exact=gmpy2.log)) == [("accuracy", "subject")]


def test_flushed_results_stay_out_of_the_largest_error():
    assert exp([0.0, 1.0], x=[-95.0, 0.0]).figures["subject_ulp"] == 0


def test_errors_are_kept_on_request_and_have_no_size_where_flushed_or_nan():
    x, subject = [-95.0, 0.0, 0.0], [0.0, 1 + 20 * 2.0**-23, np.nan]
    assert exp(subject, x=x).errors == ()
    ours, theirs = exp(subject, np.exp(x), x=x, keep_errors=True).errors
    np.testing.assert_array_equal(ours, [np.nan, 20, np.nan])
    assert theirs.max() <= 0.5


def test_undefined_results_blame_no_one():
    def absolute_slope(*results):
        return verdict_of(lambda x: Truth(np.sign(x), undefined=x == 0), [[0.0, 2.0]], *results)

    assert findings(absolute_slope([1.0, 1.0], [0.0, 1.0])) == [("accuracy", "neither")]
    assert cell(absolute_slope([1.0, 1.0], [0.0, 1.0]).faults[0])["true_value"] == ""
    assert absolute_slope([7.0, 1.0], [7.0, 1.0]).status == absolute_slope([7.0, 1.0]).status == "exact"
    assert findings(absolute_slope([1.0, 5.0], [1.0, 1.0])) == [("accuracy", "subject")]


def test_another_definition_excuses_the_baseline_only():
    def disputed(*results):
        return verdict_of(lambda x: Truth(x, disputed=True), [[2.0]], *results)

    assert findings(disputed([2.0], [3.0])) == [("accuracy", "neither")]
    assert findings(disputed([3.0], [2.0])) == [("accuracy", "subject")]


def test_integers_must_match_to_the_last_bit():
    big = np.array([2**62 + 1, 5])
    verdict = verdict_of(np.negative, [big], -big, -big + [1, 0], dtype="int64", rule=Rule.EXACT)
    assert findings(verdict) == [("value", "baseline")]
    assert (cell(verdict.faults[0])["true_value"], verdict.figures["max_abs_error"]) == (str(-(2**62) - 1), 1)


def test_integers_wrap():
    assert verdict_of(np.add, [[127], [1]], [-128], dtype="int8", rule=Rule.EXACT).status == "exact"


def test_complex_error_is_normwise():
    def identity(result):
        return verdict_of(lambda z: z, [[1 + 1e-9j]], [result], dtype="complex64")

    assert identity(1 + 0j).status == "close"
    assert findings(identity(1 + 1e-5j)) == [("accuracy", "subject")]


def test_the_wrong_side_of_a_branch_cut_is_a_zero_sign():
    def sqrt(*results):
        return verdict_of(np.sqrt, [[complex(-9, -0.0)]], *results, dtype="complex64", exact=gmpy2.sqrt)

    assert findings(sqrt([3j], [-3j])) == [("zero_sign", "subject")]
    assert findings(sqrt([4j], [-3j])) == [("accuracy", "subject")]


def test_a_flushed_part_on_a_branch_cut_is_the_same_fault_as_a_zero():
    verdict = verdict_of(np.sqrt, [[complex(-9, -TINY)]], [3j], dtype="complex64", exact=gmpy2.sqrt)
    assert findings(verdict) == [("zero_sign", "subject")]


@pytest.mark.parametrize(("result", "causes"), [(complex(np.inf, np.inf), []), (0j, [("inf", "subject")])])
def test_complex128_overflow_is_judged_past_the_largest_value(result, causes):
    assert findings(exp([result], x=[1e6 + 1j], dtype="complex128")) == causes


def test_a_subnormal_that_is_compared_as_zero_and_passed_on_is_subnormal():
    sign = verdict_of(np.sign, [[TINY, 0.0]], [TINY, 100 * TINY])
    assert findings(sign) == [("accuracy", "subject"), ("subnormal", "subject")]
    sort = verdict_of(np.sort, [[TINY, 0.0]], [TINY, 0.0], rule=Rule.EXACT, pointwise=False)
    assert findings(sort) == [("subnormal", "subject")]


def test_an_inaccurate_subnormal_result_is_not_a_flush():
    assert findings(verdict_of(np.negative, [[TINY]], [-TINY * 1.01])) == [("accuracy", "subject")]


def test_mpfr_rejects_a_wrong_float64_truth():
    def sloppy(x):
        return np.exp(x) * np.where(x < 0, 1.01, 1)

    assert findings(verdict_of(sloppy, [X], EXP)) == [("accuracy", "subject")]
    confirmed = verdict_of(sloppy, [X], EXP, exact=gmpy2.exp)
    assert confirmed.status == "exact"
    assert confirmed.figures["subject_ulp"] <= 0.5


def test_after_a_rejection_the_next_elements_are_judged():
    verdict = verdict_of(
        lambda x: np.exp(x) * np.where(x < 0, 1.01, 1), [X], moved(EXP, 30, 20), exact=gmpy2.exp
    )
    assert [(fault.elements, cell(fault)["worst_input"]) for fault in verdict.faults] == [(1, "3.5")]


def test_an_element_that_mpfr_cannot_answer_is_not_judged():
    assert verdict_of(np.exp, [X], moved(EXP, 5, 20), exact=lambda x: None).faults == ()


def test_the_float64_sample_holds_every_edge_and_the_largest_disagreement():
    x = np.linspace(1, 2, 4097)
    right = np.sqrt(x)
    for at, edges, results in ((1001, (x[1001],), 1), (1002, (), 2)):
        # The float64 truth shares the subject's error, so only MPFR can see it.
        wrong = moved(right, at, 40, "float64")
        sides = [wrong, moved(right, at, 10, "float64") if results == 2 else None][:results]
        screen = dict(zip(x, moved(right, at, 25 if results == 2 else 40, "float64"), strict=True))
        verdict = verdict_of(
            np.vectorize(screen.get), [x], *sides, dtype="float64", exact=gmpy2.sqrt, edges=edges
        )
        assert findings(verdict) == [("accuracy", "subject")]
        assert 96 <= verdict.figures["mpfr_sample"] < 200


def test_float64_overflow_is_judged_past_the_largest_value():
    largest = DTYPES["float64"].largest
    assert exp([np.inf], x=[710.0], dtype="float64").status == "exact"
    verdict = exp([largest], x=[710.0], dtype="float64")
    assert (findings(verdict), cell(verdict.faults[0])["true_value"]) == ([("inf", "subject")], "inf")


def test_figures_compare_the_two_sides():
    figures = verdict_of(lambda x: x, [[3.0, 4.0, np.inf]], [3.0, 4.0, np.inf], [3.0, 5.0, np.inf]).figures
    assert (figures["max_abs_error"], figures["mean_abs_error"]) == (1, 0.5)
    assert (figures["max_rel_error"], figures["matrix_rel_fro_error"]) == (0.2, 0.2)
    assert figures["max_ulp_diff"] == 2**21


def test_an_empty_case_has_no_figures_of_error():
    verdict = exp([], [], x=[])
    assert verdict.status == "exact"
    assert not {"max_abs_error", "subject_ulp"} & set(verdict.figures)


class TestShapeAndDtype:
    def test_the_side_that_differs_from_the_truth_is_blamed(self):
        assert findings(exp(EXP, EXP[:-1])) == [("shape", "baseline")]
        assert findings(exp((np.exp(X),), EXP)) == [("dtype", "subject")]

    @pytest.mark.parametrize(("unfit", "cause"), [(EXP[:-1], "shape"), ((EXP.astype(np.int32),), "dtype")])
    def test_an_unfit_side_does_not_hide_the_other_sides_fault(self, unfit, cause):
        wrong = moved(EXP, 5, 20)
        assert findings(exp(wrong, unfit)) == [("accuracy", "subject"), (cause, "baseline")]
        verdict = exp(unfit, wrong)
        assert findings(verdict) == [("accuracy", "baseline"), (cause, "subject")]
        assert "subject_ulp" not in verdict.figures
        assert float(cell(verdict.faults[-1])["baseline_value"]) == wrong[5]

    def test_an_open_dtype_blames_no_one(self):
        verdict = verdict_of(lambda x: Truth(x, any_dtype=True), [X], X, (X,))
        assert findings(verdict) == [("dtype", "neither")]


class TestBetweenJaxRunners:
    def test_a_shared_error_is_no_change(self):
        wrong = changed(moved(EXP, 5, 100), 6, np.nan)
        assert exp(wrong, wrong, peers=True).status == "exact"
        assert exp(moved(wrong, 5, 8), wrong, peers=True).status == "close"

    def test_a_shared_dtype_or_shape_is_no_change(self):
        assert exp((np.exp(X),), (np.exp(X),), peers=True).status == "exact"
        assert exp(EXP[:-1], EXP[:-1], peers=True).status == "exact"
        assert findings(exp(EXP, (np.exp(X),), peers=True)) == [("dtype", "baseline")]

    def test_crossing_the_tolerance_by_a_step_is_no_change(self):
        assert exp(moved(EXP, 16, 17), moved(EXP, 16, 15), peers=True).status == "close"

    @pytest.mark.parametrize(
        ("subject", "baseline", "blame"), [(40, 0, "subject"), (0, 40, "baseline"), (40, 80, "both")]
    )
    def test_the_truth_assigns_the_blame(self, subject, baseline, blame):
        verdict = exp(moved(EXP, 5, subject), moved(EXP, 5, baseline), peers=True)
        assert findings(verdict) == [("accuracy", blame)]

    def test_only_the_changed_element_counts(self):
        old = moved(EXP, 5, 100)
        assert findings(exp(changed(old, 9, np.nan), old, peers=True)) == [("nan", "subject")]

    def test_with_no_truth_there_is_no_blame(self):
        verdict = verdict_of(None, [X], moved(EXP, 5, 40), EXP, peers=True)
        assert findings(verdict) == [("accuracy", "")]
        assert "subject_ulp" not in verdict.figures
        assert verdict_of(None, [X], moved(EXP, 5, 2), EXP, peers=True).status == "close"

    def test_with_no_truth_and_no_peer_there_is_nothing_to_judge_by(self):
        assert verdict_of(None, [X], EXP, EXP).status == "unsupported"
