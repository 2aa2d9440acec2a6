"""Special functions, bits, casts, promotion and random numbers: their truths against other sources."""

import math

import gmpy2
import mpmath
import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, widen
from opdiff.judge.truth import Truth
from opdiff.judge.verdict import Status
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.threefry import threefry
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from opdiff.store.record import Outcome
from tests.verdicts import decide

INF, NAN = math.inf, math.nan


def case_of(name):
    """`op/variant/dtype`, and then the shape and inputs if they matter."""
    parts = name.split("/")
    return Case(*parts, *["4099", "normal"][len(parts) - 3 :])


def truth_of(name, *operands):
    case = case_of(name)
    arrays = [widen(np.array([one], case.dtype.numpy)) for one in operands]
    with np.errstate(all="ignore"):
        answer = BUILT_IN[case.op].expectation(case).truth(*arrays)
    return answer if isinstance(answer, Truth) else Truth(answer)


def exact_of(name, *operands):
    case = case_of(name)
    with gmpy2.context(precision=192), np.errstate(all="ignore"):
        return BUILT_IN[case.op].expectation(case).exact(*map(gmpy2.mpfr, operands))


def faults_of(name, inputs, *sides, peers=False):
    case = case_of(name)
    subject, baseline = [*(Outcome(Status.RECORDED, (side,)) for side in sides), None][:2]
    verdict = decide(BUILT_IN[case.op], case, inputs, subject, baseline, Tolerance(), peers)
    return {(fault.cause, fault.blame) for fault in verdict.faults}


def row(dtype, *values):
    return np.array([values], DTYPES[dtype].numpy)


def lower_tail(a, x):
    return mpmath.gammainc(a, 0, x, regularized=True)


def upper_tail(a, x):
    return mpmath.gammainc(a, x, regularized=True)


def tail_slope(a, x):
    return mpmath.diff(lambda shape: lower_tail(shape, x) if x < a else -upper_tail(shape, x), a)


def sample_slope(a, x):
    return -tail_slope(a, x) * mpmath.gamma(a) * mpmath.exp(x) / x ** (a - 1)


GAMMA_POINTS = [(0.5, 0.25), (1e-9, 0.99), (1e-9, 1.01), (3, 7.5), (90, 4.5), (1000, 999), (1000, 1001)]
BESSEL_POINTS = [(-1e-8,), (3,), (-49.5,), (50.5,), (-1e30,)]
REFERENCES = {
    "bessel_i0e/default": (lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), BESSEL_POINTS),
    "bessel_i1e/default": (lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), BESSEL_POINTS),
    "zeta/direct": (mpmath.zeta, [(1.001, 0.5), (2.5, 80), (60, 3.25), (3, -4.25), (4, -0.75)]),
    "zeta/shifted": (lambda s, q: mpmath.zeta(abs(s) + 2, abs(q) + 1), [(-1.5, -0.25)]),
    "polygamma/order_1": (lambda x: mpmath.psi(1, x), [(0.125,), (-10.25,), (1e9,)]),
    "polygamma/order_2": (lambda x: mpmath.psi(2, x), [(7,), (-10.5,)]),
    "igamma/default": (lower_tail, GAMMA_POINTS),
    "igammac/default": (upper_tail, [*GAMMA_POINTS, (1e-40, 0.5)]),
    "igamma_grad_a/default": (tail_slope, GAMMA_POINTS),
    "random_gamma_grad/default": (sample_slope, GAMMA_POINTS),
    "betainc/default": (
        lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True),
        [(0.5, 0.5, 0.25), (2, 3, 0.9), (90, 80, 0.5), (0.5, 1e-30, 0.99)],
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_both_truths_of_a_special_function_agree_with_mpmath(name):
    reference, points = REFERENCES[name]
    for point in points:
        with mpmath.workdps(90):
            expected = reference(*map(mpmath.mpf, point))
            exact = mpmath.mpf(str(exact_of(f"{name}/float64", *point)))
            assert abs(exact / expected - 1) < 1e-25, point
        screened = truth_of(f"{name}/float64", *point).value[0]
        assert screened == pytest.approx(float(expected), rel=1e-10, abs=0), point


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("lgamma/default/float32", (-INF,), INF),
        ("lgamma/default/float32", (-3,), INF),
        ("digamma/default/float32", (-0.0,), INF),
        ("polygamma/order_1/float32", (-3,), INF),
        ("polygamma/order_1/float32", (INF,), 0),
        ("zeta/direct/float32", (1, 2), INF),
        ("zeta/direct/float32", (1e30, 1), 1),
        ("zeta/direct/float32", (INF, 2), 0),
        ("igamma/default/float32", (0, 2), 1),
        ("igamma/default/float32", (-1, 2), NAN),
        ("igammac/default/float32", (INF, 2), 1),
        ("igamma_grad_a/default/float32", (2, INF), 0),
        ("betainc/default/float32", (0, 2, 0.5), 1),
        ("betainc/default/float32", (1, 2, 1.5), NAN),
        ("shift_left/default/int32", (1, 31), -(2**31)),
        ("shift_left/default/int32", (1, 32), 0),
        ("shift_left/default/uint64", (1, 64), 0),
        ("shift_right_logical/default/int8", (-128, 7), 1),
        ("shift_right_logical/default/int8", (-128, -1), 0),
        ("shift_right_arithmetic/default/int32", (-5, 40), -1),
        ("shift_right_arithmetic/default/uint8", (128, 1), 192),
        ("population_count/default/int4", (-1,), 4),
        ("clz/default/int16", (0,), 16),
        ("clz/default/int64", (-1,), 0),
        ("mulhi/default/int64", (-(2**63), 2**63 - 1), -(2**62)),
        ("mulhi/default/uint64", (2**64 - 1, 2**64 - 1), 2**64 - 2),
        ("convert_element_type/to_uint8/float32", (-0.75,), 0),
        ("convert_element_type/to_int8/int32", (200,), -56),
        ("bitcast_convert_type/to_int32/float32", (1,), 0x3F800000),
        ("bitcast_convert_type/split_to_uint8/uint16", (0x1234,), [0x34, 0x12]),
        ("reduce_precision/e5m10/float32", (65519,), 65504),
        ("reduce_precision/e5m10/float32", (65520,), INF),
        ("reduce_precision/e5m10/float32", (2.0**-15,), 0),
        ("reduce_precision/e8m7/float32", (1 + 3 / 256,), 1 + 4 / 256),
    ],
)
def test_truth_at_values_that_a_definition_fixes(name, operands, expected):
    truth = truth_of(name, *operands)
    assert not np.any(truth.undefined)
    np.testing.assert_equal(truth.value[0].tolist(), expected)


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("digamma/default/float32", (-3,)),
        ("polygamma/order_2/float32", (-3,)),
        ("zeta/direct/float32", (2.5, -0.5)),
        ("igamma/default/float32", (0, 0)),
        ("betainc/default/float32", (0, 0, 0.5)),
        ("convert_element_type/to_int64/float64", (2.0**63,)),
        ("convert_element_type/to_uint8/float32", (-1,)),
    ],
)
def test_no_answer_is_claimed_where_there_is_none(name, operands):
    assert truth_of(name, *operands).undefined.all()


def test_lgamma_beside_a_root_is_judged_by_relative_error():
    inputs = (row("float32", 2 + 2**-15),)
    assert not faults_of("lgamma/default/float32/1", inputs, row("float32", 1.29026506e-5))
    assert faults_of("lgamma/default/float32/1", inputs, row("float32", 1.33514e-5)) == {
        ("accuracy", "subject")
    }


def test_inputs_keep_clear_of_the_unbounded_loops():
    a, x = map(widen, BUILT_IN["igamma"].inputs(case_of("igamma/default/float64/4099/structured"), 42))
    assert (a > 1e100).any()
    assert not ((a > 1e4) & (a == x)).any()
    (x,) = BUILT_IN["polygamma"].inputs(case_of("polygamma/order_2/float64/4099/wide"), 42)
    assert not ((x < -1e4) & (x != np.floor(x))).any()


@pytest.mark.parametrize(
    ("source", "value", "once", "twice"),
    [("float64", 1 + 2**-8 + 2**-40, 1 + 2**-7, 1), ("int64", 2**62 + 2**54 + 1, 2**62 + 2**55, 2**62)],
)
def test_a_cast_that_rounds_twice_is_caught(source, value, once, twice):
    sides = row("bfloat16", float(once)), row("bfloat16", float(twice))
    found = faults_of(f"convert_element_type/to_bfloat16/{source}/1", (row(source, value),), *sides)
    assert found == {("accuracy", "baseline")}


@pytest.mark.parametrize(
    ("to", "value", "sides", "cause"),
    [("float8_e4m3fn", 480, (NAN, 448), "nan"), ("int32", INF, (2**31 - 1, -(2**31)), "value")],
)
def test_casts_past_the_limit_blame_no_one(to, value, sides, cause):
    name = f"convert_element_type/to_{to}/float32/1"
    assert faults_of(name, (row("float32", value),), *(row(to, one) for one in sides)) == {(cause, "neither")}


def test_promotion_blames_only_where_both_frameworks_promise_the_same_dtype():
    sides = row("float64", 1.1), row("float32", 1.1)
    assert faults_of("promote_scalar/float_x64/int32/1", (row("int32", 1),), *sides) == {("dtype", "neither")}
    found = faults_of("promote_scalar/float_x64/float32/1", (row("float32", 1),), *sides)
    assert found == {("dtype", "subject")}


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    words = threefry(np.array(key, np.uint32), *np.array(counter, np.uint32)[:, None])
    assert tuple(int(word[0]) for word in words) == expected


def test_gamma_samples_may_differ_by_rounding_but_not_by_a_draw():
    inputs = row("uint32", 0, 0), row("float32", 0.1)

    def against(other):
        sides = row("float32", 1e-6), row("float32", other)
        return faults_of("random_gamma/default/float32/1", inputs, *sides, peers=True)

    assert not against(1.0001e-6)
    assert against(0.01) == {("accuracy", "")}


@pytest.mark.parametrize(
    "name",
    [
        "random_bits/unpartitioned/uint8/4099/wide",
        "random_uniform/default/bfloat16/4099/special",
        "random_normal/default/float32/4099/normal",
        "promote_mixed/with_float16/bfloat16/67/normal",
        "jit_scalar/keyword/float64/scalar/special",
        "shift_right_arithmetic/default/int8/4099/exhaustive",
    ],
)
def test_jax_passes_where_it_is_healthy(name):
    case = case_of(name)
    op = BUILT_IN[case.op]
    inputs = op.inputs(case, 42)
    verdict = decide(
        op, case, inputs, JaxRunner(RunnerSpec()).run(OpProgram(op, case), inputs), None, Tolerance()
    )
    assert verdict.status in (Status.EXACT, Status.CLOSE)
