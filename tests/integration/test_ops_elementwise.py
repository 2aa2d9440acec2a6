"""The truths of the elementwise ops, against specifications, MPC and each other."""

import itertools
from fractions import Fraction
from math import inf, nan, pi

import gmpy2
import jax
import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, SIGNED_FLOATS, join_parts, widen
from opdiff.cases.points import every_value
from opdiff.judge.fault import Blame, Cause
from opdiff.judge.output import differing
from opdiff.judge.truth import Truth
from opdiff.judge.verdict import Status
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.families import activation, basic, exp_trig, half_turns, mixed_operands
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from opdiff.store.record import Outcome
from tests.verdicts import decide

WITH_EXACT = [
    op
    for module in (activation, basic, exp_trig, half_turns, mixed_operands)
    for op in module.OPS
    if op.exact
]
IN_MPC = ["sqrt", "exp", "log", *map("".join, itertools.product(["", "a"], ["sin", "cos", "tan"], ["", "h"]))]
ABOVE, BELOW = 0.0, -0.0


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def expectation(name, dtype, variant=None):
    op = BUILT_IN[name]
    return op.expectation(Case(name, variant or op.variants[0].name, dtype, "4099", "normal"))


def truth(name, dtype, *operands, variant=None):
    answer = expectation(name, dtype, variant).truth(*(np.atleast_1d(one) for one in operands))
    return answer if isinstance(answer, Truth) else Truth(answer)


def exact(name, dtype, columns, variant=None):
    function = expectation(name, dtype, variant).exact
    with gmpy2.context(precision=192):
        rows = zip(*(column.tolist() for column in columns), strict=True)
        values = np.array([complex(function(*map(to_gmpy2, row))) for row in rows])
    return values if DTYPES[dtype].is_complex else values.real


def to_gmpy2(value):
    return gmpy2.mpc(value.real, value.imag) if isinstance(value, complex) else gmpy2.mpfr(value)


def faults(name, dtype, operands, result):
    case = Case(name, BUILT_IN[name].variants[0].name, dtype, "1", "special")
    inputs = [DTYPES[dtype].narrow(np.array([[one]])) for one in operands]
    outcome = Outcome(Status.RECORDED, (DTYPES[dtype].narrow(np.array([[result]])),))
    return [fault.cause for fault in decide(BUILT_IN[name], case, inputs, outcome, None, Tolerance()).faults]


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("max", (-0.0, 0.0), 0.0),
        ("max", (0.0, -0.0), 0.0),
        ("min", (0.0, -0.0), -0.0),
        ("max", (1.0, nan), nan),
        ("min", (nan, -inf), nan),
        ("clamp", (3.0, 0.0, 2.0), 2.0),
        ("rem", (-7.0, 2.0), -1.0),
        ("rem", (-4.0, 2.0), -0.0),
        ("rem", (5.0, inf), 5.0),
        ("pow", (-1.0, inf), 1.0),
        ("pow", (nan, 0.0), 1.0),
        ("pow", (-0.0, -3.0), -inf),
        ("pow_literal", (-inf,), inf),
        ("pow_literal", (-0.0,), 0.0),
        ("integer_pow", (-0.0,), -0.0),
        ("sign", (-0.0,), -0.0),
        ("rsqrt", (-0.0,), -inf),
        ("erf_inv", (-0.0,), -0.0),
        ("atan2", (-0.0, -0.0), -pi),
        ("nextafter", (0.0, -0.0), -0.0),
        ("nextafter", (-inf, 0.0), -DTYPES["float32"].largest),
        ("round", (2.5,), 2.0),
        ("ceil", (-0.5,), -0.0),
        ("sinpi", (-3.0,), -0.0),
        ("sinpi", (1.5,), -1.0),
        ("cospi", (-1.5,), 0.0),
        ("cospi", (2.0**100,), 1.0),
        ("tanpi", (1.0,), -0.0),
        ("tanpi", (1.5,), -inf),
        ("atan2pi", (0.0, -0.0), 1.0),
        ("exp2m1", (10.0,), 1023.0),
        ("polynomial", (2.0,), 27.0),
        ("lt_to", (-0.0, 0.0), True),
        ("lt_to", (inf, nan), True),
        ("eq_to", (nan, nan), True),
    ],
)
def test_real_truths_follow_the_specifications(name, operands, expected):
    assert not differing(truth(name, "float32", *operands).value, np.array([expected])).any()


def test_rounding_away_from_zero_does_not_round_twice():
    values = [0.49999999999999994, -0.25, 2.5, -2.5, 2.0**52 + 1, inf]
    rounded = truth("round", "float64", values, variant="away_from_zero").value
    assert not differing(rounded, np.array([0.0, -0.0, 3.0, -3.0, 2.0**52 + 1, inf])).any()


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("sqrt", [complex(-4, BELOW)], -2j),
        ("rsqrt", [complex(-4, BELOW)], 0.5j),
        ("log", [complex(-1, BELOW)], -pi * 1j),
        ("log1p", [complex(-2, BELOW)], -pi * 1j),
        ("log1p", [complex(-2, ABOVE)], pi * 1j),
        ("log1p", [1e-200 + 2e-200j], 1e-200 + 2e-200j),
        ("expm1", [1e-200 + 2e-200j], 1e-200 + 2e-200j),
        ("acosh", [complex(-1, BELOW)], -pi * 1j),
        ("pow", [complex(-4, BELOW), 0.5 + 0j], -2j),
        ("div", [1e308 + 1e308j, 1e308 - 1e308j], 1j),
        ("div", [1 + 0j, complex(inf, nan)], 0j),
        ("sign", [complex(5e-324, -5e-324)], (1 - 1j) / 2**0.5),
        ("atan2", [1 + 0j, -1 + 0j], 0.75 * pi + 0j),
        ("atan2", [1e-200j, 1 + 0j], 1e-200j),
    ],
)
def test_complex_truths_on_cuts_and_at_extreme_sizes(name, operands, expected):
    columns = [np.array([one]) for one in operands]
    for value in (truth(name, "complex128", *columns).value, exact(name, "complex128", columns)):
        assert abs(value[0] - expected) <= 1e-15 * abs(expected)


def test_an_infinity_times_a_finite_number_is_an_infinity():
    operands = [1j, complex(inf, -inf)]
    assert faults("mul", "complex64", operands, complex(inf, inf)) == []
    assert faults("mul", "complex64", operands, complex(nan, nan)) == [Cause.NAN]


def test_beside_a_nan_a_quotient_may_be_infinite_but_not_finite():
    operands = [complex(-2, nan), 0j]
    assert faults("div", "complex64", operands, complex(-inf, nan)) == []
    assert faults("div", "complex64", operands, 0j) == [Cause.NAN]


@pytest.mark.parametrize("name", IN_MPC)
def test_complex_functions_agree_with_mpc(name):
    sizes = [0.0, 1e-20, 0.5, 1.0, 1 + 2.0**-40, 3.0, 200.0, inf]
    parts = np.array([*sizes, *(-size for size in sizes), nan])
    values = join_parts(parts[:, None], parts[None, :]).ravel()
    expected = np.array([complex(getattr(gmpy2, name)(to_gmpy2(one))) for one in values.tolist()])
    assert_close(exact(name, "complex128", [values]), expected, 4e-16)


def assert_close(seen, expected, tolerance):
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isinf(seen), np.isinf(expected))
    np.testing.assert_array_equal(np.isfinite(seen), finite)
    np.testing.assert_allclose(seen[finite], expected[finite], rtol=tolerance, atol=1e-320)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, dtype) for op in WITH_EXACT for dtype in ("float32", "complex64") if dtype in op.dtypes],
    ids=lambda one: getattr(one, "name", one),
)
def test_the_fast_truth_agrees_with_mpfr(op, dtype):
    # A phase that grows with the operand is beyond long double too, and is left to MPFR.
    bounded_phase = dtype == "complex64" and op.name in ("pow", "exp2")
    for family in ("normal",) if bounded_phase else ("normal", "wide", "special", "edges"):
        inputs = op.inputs(Case(op.name, op.variants[0].name, dtype, "4099", family), 42)
        columns = [widen(array).ravel()[:100] for array in inputs]
        fast = truth(op.name, dtype, *columns).flat()
        judged = np.flatnonzero(~np.broadcast_to(fast.undefined, fast.value.shape))
        precise = exact(op.name, dtype, [column[judged] for column in columns])
        if dtype == "float32":
            zero = precise == 0
            assert not differing(fast.value[judged][zero], precise[zero]).any()
        assert_close(fast.value[judged], precise, 1e-12)


@pytest.mark.parametrize("name", [name for name in SIGNED_FLOATS if DTYPES[name].bits <= 16])
def test_nextafter_visits_every_value(name):
    values = every_value(DTYPES[name])
    ladder = np.unique(values[np.isfinite(values)])
    np.testing.assert_array_equal(truth("nextafter", name, ladder[:-1], ladder[-1]).value, ladder[1:])
    np.testing.assert_array_equal(truth("nextafter", name, ladder[1:], ladder[0]).value, ladder[:-1])


def test_fma_rounds_once_where_float64_would_see_a_tie():
    a, b, tie = 1 + 2.0**-4, 1 + 2.0**-4, 1 + 2.0**-3 + 2.0**-8
    assert Fraction(a) * Fraction(b) == Fraction(tie)
    assert faults("fma", "bfloat16", [a, b, 2.0**-100], tie + 2.0**-8) == []
    assert faults("fma", "bfloat16", [a, b, 2.0**-100], tie - 2.0**-8) == [Cause.ACCURACY]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_fmuladd_may_round_the_product(dtype):
    a = 1 + 2 * DTYPES[dtype].roundoff
    operands = [a, a, -(2 * a - 1)]
    assert faults("fma", dtype, operands, 0.0) == [Cause.ACCURACY]
    assert faults("fmuladd", dtype, operands, 0.0) == []
    assert faults("fmuladd", dtype, operands, 64 * DTYPES[dtype].roundoff) == [Cause.ACCURACY]


def test_a_bound_is_a_fault_only_past_its_rounded_value():
    rounded_pi = float(np.float32(pi))
    assert faults("atan2", "float32", [3e-7, -1.0], rounded_pi) == []
    assert faults("atan2", "float32", [3e-7, -1.0], rounded_pi + 2.0**-22) == [Cause.RANGE]
    assert faults("tanh", "float32", [20.0], 1 + 2.0**-23) == [Cause.RANGE]


def test_integer_division_truncates_and_keeps_all_64_bits():
    x, y = np.array([-7, 7, 2**63 - 1, -(2**63)]), np.array([2, -2, 3, 2**63 - 1])
    assert truth("div", "int64", x, y).value.tolist() == [-3, -3, (2**63 - 1) // 3, -1]
    assert truth("rem", "int64", x, y).value.tolist() == [-1, 1, 1, -1]


@pytest.mark.parametrize(
    ("name", "dtype"), list(itertools.product(["div", "rem"], ["int8", "int32", "uint8"]))
)
def test_trapping_operands_are_only_in_their_own_cases(name, dtype):
    op, seen = BUILT_IN[name], set()
    for variant in op.variants:
        shape = (variant.shapes or op.shapes).quick[0]
        for family in op.families(Case(name, variant.name, dtype, shape, "normal")):
            inputs = op.inputs(Case(name, variant.name, dtype, shape, family), 42)
            for x, y in zip(*map(widen, inputs), strict=True):
                if np.any((y == 0) | (x == DTYPES[dtype].lowest) & (y == -1)):
                    seen.add(family)
    assert seen == ({"zero_divisor"} if dtype == "uint8" else {"zero_divisor", "overflowing_quotient"})


def test_a_cross_too_large_to_list_is_sampled():
    case = Case("select_n", "scalar_selector", "complex64", "scalar__67", "special")
    _, first, *others = BUILT_IN["select_n"].inputs(case, 42)
    assert len(np.unique(first.view(np.uint64))) == 49
    assert all(differing(first, other).mean() > 0.9 for other in others)


def jax_faults(name, variant, dtype, shape):
    op, runner, found = BUILT_IN[name], JaxRunner(RunnerSpec()), set()
    for family in op.families(Case(name, variant, dtype, shape, "normal")):
        case = Case(name, variant, dtype, shape, family)
        inputs = op.inputs(case, 42)
        verdict = decide(op, case, inputs, runner.run(OpProgram(op, case), inputs), None, Tolerance())
        found |= {fault.cause for fault in verdict.faults if fault.blame is Blame.SUBJECT}
    return found - {Cause.SUBNORMAL}


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="these are the defects of JAX 0.10.2")
@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("exp2/default/float32/4099", Cause.ACCURACY),
        ("erf/default/float32/4099", Cause.RANGE),
        ("div/scalar_rhs/float32/67__scalar", Cause.ACCURACY),
        ("sqrt/default/complex64/4099", Cause.ZERO_SIGN),
    ],
)
def test_the_input_families_reach_known_defects(program, cause):
    assert cause in jax_faults(*program.split("/"))


@pytest.mark.parametrize("name", ["add", "div", "max", "clamp", "select_n", "floor"])
def test_healthy_kernels_stay_quiet(name):
    assert jax_faults(name, "default", "float32", "4099") == set()
