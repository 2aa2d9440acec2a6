"""Single ranges of the float32 sweep. A whole sweep is 256 of them, and belongs to the benchmarks."""

import math
from dataclasses import dataclass, replace
from functools import cache

import jax
import numpy as np
import pytest
from jax import lax

from opdiff.cases import DTYPES, Case
from opdiff.cases.ranges import BINADE_PATTERNS, HOST_BLOCK, RANGE_PATTERNS, Range
from opdiff.engine.exhaustive.sweep import RangeSweep
from opdiff.judge import Question, Status
from opdiff.judge.case import judge
from opdiff.judge.profile import ErrorProfile
from opdiff.judge.truth import as_truths
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.families import activation, rounding
from opdiff.report.published import published
from opdiff.store import Outcome
from tests.benchmarks.calibrate import on_mpfr
from tests.runs import PLANTED


def sweep(opdiff, op, parts, *arguments):
    cases = ",".join(f"{op}/default/float32/*/exhaustive@{part}" for part in parts)
    return opdiff(PLANTED, "mode=accuracy", f"cases=[{cases}]", *arguments)


@pytest.mark.parametrize("screen", ["host", "device"])
def test_the_figures_equal_those_of_a_plain_loop(opdiff, screen):
    run = sweep(opdiff, "exp2", ["41"], f"screen={screen}")
    x = np.arange(0x41 << 24, 0x42 << 24, dtype=np.uint32).view(np.float32)
    truth = np.exp2(x.astype(np.float64))
    errors = np.abs(np.asarray(jax.jit(lax.exp2)(x)) - truth) / np.ldexp(1.0, np.frexp(truth)[1] - 24)

    (row,), (summary,) = run.rows, run.table("exhaustive_summary.csv")
    assert (row["coverage"], row["notes"]) == ("sampled", "1 of 256 ranges.")
    assert float(row["subject_ulp"]) == pytest.approx(errors.max(), abs=1e-5)
    assert float(summary["worst_input"]) == x[errors.argmax()]
    failures = int((errors > 16).sum())
    assert summary["failures"] == f"{failures} accuracy" * bool(failures)
    histogram = run.table("exhaustive_histogram.csv")
    assert sum(int(one["count"]) for one in histogram) == RANGE_PATTERNS
    for one in histogram:
        inside = (errors > float(one["above_ulp"] or -1)) & (errors <= float(one["up_to_ulp"]))
        # The device's reference is within 1e-6 ULP of the truth, which moves a few errors across an edge.
        assert int(one["count"]) == pytest.approx(inside.sum(), abs=50 * (screen == "device"))
    by_binade = {int(one["exponent"]): float(one["max_ulp"]) for one in run.table("exhaustive_binades.csv")}
    assert by_binade == pytest.approx(dict(zip((3, 4), errors.reshape(2, -1).max(1), strict=True)), abs=1e-5)


@pytest.mark.parametrize("screen", ["host", "device"])
def test_one_bad_input_among_millions_is_found(opdiff, screen):
    run = sweep(opdiff, "needles", ["3f", "80"], f"screen={screen}")
    found = {(one["cause"], one["elements"], one["worst_input"]) for one in run.findings}
    assert found == {
        ("nan", "1", "1.2345677614212036"),
        ("accuracy", "1", "0.75"),
        ("zero_sign", "1", "-0.0"),
    }


@dataclass(frozen=True)
class OneBlock(Range):
    start: int = 0

    def block_starts(self):
        return [self.start]


def block_at(op, x):
    start = int(np.float32(x).view(np.uint32)) // HOST_BLOCK * HOST_BLOCK
    return OneBlock(op.name, "default", "float32", str(HOST_BLOCK), "exhaustive", start=start)


@cache
def kernel_of(name):
    jitted = jax.jit(BUILT_IN[name].jax)
    return lambda x: np.array(jitted(x))


def swept(op, case, kernels):
    runs = [lambda xs, one=one: Outcome(Status.RECORDED, (one(xs[0][0])[None],)) for one in kernels]
    sweep = RangeSweep(op, case, runs, Question())
    return sweep.verdict(), sweep.profiles


def assert_screen_changes_nothing(op, case, kernels):
    """Gives the verdict, which must be that of the judge on every element."""
    bits = np.arange(case.start, case.start + HOST_BLOCK, dtype=np.uint32)
    x = bits.view(np.float32)
    outputs = [[kernel(x)[None]] for kernel in kernels]
    plain = judge(op.expectation(case.whole), [x[None]], outputs, Question(), keep_errors=True)
    verdict, profiles = swept(op, case, kernels)

    def faults(one):
        # These two are relative to the elements that the judge was given.
        return [repr(replace(fault, place=0, frequency=0)) for fault in one.faults]

    assert (verdict.status, faults(verdict)) == (plain.status, faults(plain))
    for name in ("subject_ulp", "baseline_ulp", "jax_has_nan", "torch_has_nan", "all_close"):
        assert verdict.figures.get(name) == plain.figures.get(name), name
    for profile, errors in zip(profiles, plain.errors, strict=True):
        expected = ErrorProfile()
        expected.add(errors, bits)
        assert profile.as_cell() == expected.as_cell()
    return verdict


REGIONS = {
    "one": ("exp", 1e-30),
    "infinite": ("exp", 1e10),
    "infinite in float32 alone": ("exp", 200),
    "overflow": ("exp", 88.72),
    "zero": ("exp", -1e10),
    "zero in float32 alone": ("exp", -200),
    "nan input": ("exp", np.nan),
    "ordinary": ("exp", 3),
    "two binades of results": ("exp", math.log(2)),
    "outside the domain": ("log", -3),
    "at a bound": ("tanh", 1e10),
    "constant and inexact": ("atan", 1e30),
    "negative zero": ("ceil", -0.3),
    "correctly rounded": ("sqrt", 3),
    "both signs": ("sin", 1e6),
}


def steps(count):
    return lambda y: (y.view(np.int32) + np.int32(count)).view(np.float32)


CHANGES = (steps(1), steps(-3), steps(40), np.negative, lambda y: 0, lambda y: np.inf, lambda y: np.nan)


def changed(kernel, change, where):
    def wrong(x):
        y = kernel(x)
        if len(y) == HOST_BLOCK:
            y[where] = change(y[where])
        return y

    return wrong


@pytest.mark.parametrize("region", REGIONS)
def test_the_screen_agrees_with_the_judge_on_one_changed_result(region):
    name, x = REGIONS[region]
    op, kernel = BUILT_IN[name], kernel_of(name)
    case = block_at(op, x)
    assert not assert_screen_changes_nothing(op, case, [kernel]).faults
    inner = np.random.default_rng(case.start).integers(1, HOST_BLOCK - 1, len(CHANGES) - 1)
    found = 0
    for change, at in zip(CHANGES, [*inner, HOST_BLOCK - 1], strict=True):
        verdict = assert_screen_changes_nothing(op, case, [changed(kernel, change, slice(at, at + 1))])
        found += sum(fault.elements for fault in verdict.faults)
    assert found >= 2


@pytest.mark.parametrize("region", ["one", "zero", "outside the domain", "ordinary"])
def test_the_screen_agrees_with_the_judge_on_a_wrong_baseline(region):
    name, x = REGIONS[region]
    op, kernel = BUILT_IN[name], kernel_of(name)
    kernels = [kernel, changed(kernel, lambda y: 7, slice(77, 78))]
    (fault,) = assert_screen_changes_nothing(op, block_at(op, x), kernels).faults
    assert (fault.blame, fault.elements) == ("baseline", 1)


@pytest.mark.parametrize(("ulp", "failures"), [(3, 0), (40, HOST_BLOCK)])
def test_a_constant_error_counts_for_every_input(ulp, failures):
    op, kernel = BUILT_IN["exp"], changed(kernel_of("exp"), steps(ulp), slice(None))
    verdict = assert_screen_changes_nothing(op, block_at(op, 1e-30), [kernel])
    assert verdict.figures["subject_ulp"] == ulp
    assert sum(fault.elements for fault in verdict.faults) == failures


@pytest.mark.parametrize(
    ("region", "wrong"), [("overflow", np.nan), ("infinite", -np.inf), ("outside the domain", np.inf)]
)
def test_a_whole_block_of_the_wrong_non_finite_value_is_found(region, wrong):
    name, x = REGIONS[region]
    op = BUILT_IN[name]
    verdict = assert_screen_changes_nothing(op, block_at(op, x), [lambda x: np.full_like(x, wrong)])
    assert sum(fault.elements for fault in verdict.faults) == HOST_BLOCK


def test_a_constant_truth_is_not_computed_for_each_input_but_the_kernel_is():
    truths, calls = [], []
    op = replace(BUILT_IN["exp"], truth=lambda x: truths.append(x.size) or np.exp(x), monotonic=True)
    case = Range("exp", "default", "float32", str(HOST_BLOCK), "exhaustive", part=0x60)

    def kernel(x):
        calls.append(x.view(np.uint32).sum(dtype=np.uint64))
        return kernel_of("exp")(x)

    _, (profile,) = swept(op, case, [kernel])
    assert profile.beyond[0] == RANGE_PATTERNS and sum(truths) < HOST_BLOCK
    assert sum(calls[1:]) == (2 * (0x60 << 24) + RANGE_PATTERNS - 1) * RANGE_PATTERNS // 2


@pytest.mark.parametrize(("monotonic", "width"), [(False, 0), (True, 0.001)])
def test_equal_ends_alone_do_not_make_a_truth_constant(monotonic, width):
    """The truth has a bump that the kernel lacks: at one input, or wider under a false claim."""
    op = replace(BUILT_IN["sign"], truth=lambda x: 1.0 + (abs(x - 1.25) <= width), exact=lambda x: 2)
    op = replace(op, monotonic=monotonic)
    assert assert_screen_changes_nothing(op, block_at(op, 1.25), [np.ones_like]).faults


def test_a_copy_of_an_op_is_monotonic_only_with_the_same_truth():
    op = replace(BUILT_IN["sign"], truth=lambda x: 1.0 + (x == 1.25), exact=lambda x: 2)
    assert assert_screen_changes_nothing(op, block_at(op, 1.25), [np.ones_like]).faults
    assert replace(BUILT_IN["exp"], name="my_exp", jax=lax.expm1).monotonic


@pytest.mark.parametrize("family", [activation, rounding])
def test_a_new_op_of_a_family_is_not_monotonic_unless_it_says_so(family):
    assert not family.unary("mine", lax.sin, torch=None, truth=np.sin, exact="sin").monotonic


@pytest.mark.parametrize("name", [op.name for op in BUILT_IN.values() if op.monotonic])
def test_an_op_that_is_called_monotonic_is(name):
    op = BUILT_IN[name]
    inner = np.random.default_rng(0).integers(BINADE_PATTERNS, size=62)
    bits = np.arange(512)[:, None] * BINADE_PATTERNS + np.sort([0, *inner, BINADE_PATTERNS - 1])
    for variant in op.variants:
        truth = op.expectation(Case(name, variant.name, "float32", "64", "normal")).truth
        with np.errstate(all="ignore"):
            (answer,) = as_truths(truth(bits.astype(np.uint32).view(np.float32).astype(np.float64)))
        value = answer.value
        rises, falls = (value[:, 1:] > value[:, :-1]).any(1), (value[:, 1:] < value[:, :-1]).any(1)
        assert not (rises & falls).any()
        assert np.diff(np.isnan(value)).sum(1).max() <= 1


def test_a_device_reference_that_is_wrong_is_not_trusted(opdiff):
    run = sweep(opdiff, "wrong_in_every_dtype", ["3f"], "screen=device")
    assert [(one["cause"], int(one["elements"])) for one in run.findings] == [("accuracy", RANGE_PATTERNS)]


def test_compare_sweeps_both_sides_and_keeps_the_dump(opdiff):
    old = opdiff("mode=jax-only", "ops=neg").dump.read_bytes()
    run = sweep(opdiff, "sinh", ["42"], "mode=compare")
    assert [one["runner"] for one in run.table("exhaustive_summary.csv")] == [
        "jax:cpu:jit",
        "torch:cpu:eager",
    ]
    assert float(run.rows[0]["baseline_ulp"]) < 2 and run.rows[0]["max_abs_error"] == ""
    assert run.dump.read_bytes() == old
    assert not (opdiff("ops=neg").folder / "output/reports/exhaustive_summary.csv").exists()


@pytest.mark.parametrize("choice", ["suite=full", "inputs=*"])
def test_only_its_name_starts_it(opdiff, choice):
    rows = opdiff(PLANTED, "mode=accuracy", "ops=healthy", choice).rows
    assert rows and {row["coverage"] for row in rows} == {"sampled"}


def test_jax_only_has_no_exhaustive_float32(opdiff):
    opdiff("mode=jax-only", "inputs=exhaustive", "dtypes=float32", "ops=exp").refused("mode=accuracy")


APART = {
    # asin and cbrt fail at the edge of the subnormals.
    "0.10.2": {"asin": 255.0, "cbrt": 256.0},
    # Three are now correctly rounded, and bessel_i0e(9.625) no longer is, by 8e-6 ULP.
    "0.12.2": {"acos": 0.5, "asin": 0.5, "exp2": 0.5, "bessel_i0e": 1.0, "cbrt": 256.0},
}


def worst_bfloat16(name):
    """The largest error that no flush explains, found without the judge."""
    op, dtype = BUILT_IN[name], DTYPES["bfloat16"]
    case = Case(name, "default", dtype.name, "64", "normal")
    kernel, truth = jax.jit(op.bind(op.jax, case)), op.bind(op.truth, case)
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(dtype.numpy).astype(np.float64)
        got = np.asarray(kernel(x.astype(dtype.numpy)), np.float64)
        right, at_zero = (as_truths(truth(one))[0].value for one in (x, dtype.flush(x)))
        errors = np.abs(got - right) / dtype.spacing(right)
        is_flushed = (dtype.is_subnormal(x) & (got == at_zero)) | (dtype.is_subnormal(right) & (got == 0))
    order = np.where(np.isfinite(errors) & ~(is_flushed & (errors > 0.5)), errors, 0).argsort()
    # Some libms put cbrt(2^-132) just under 2^-44, where the spacing is half, so MPFR decides.
    return max(on_mpfr(name, dtype.name, one) for one in x[order[-16:]])


def test_bfloat16_figures_equal_the_published_ones(opdiff):
    expected = {
        row["op"]: row["cpu"] for row in published() if row["dtype"] == "bfloat16" and row["op"] != "atan2"
    }
    run = opdiff(
        "mode=accuracy", "inputs=exhaustive", "dtypes=bf16", "variants=default", f"ops={','.join(expected)}"
    )
    assert {row["coverage"] for row in run.rows} == {"exhaustive"}
    measured = {row["op_name"]: math.ceil(2 * float(row["subject_ulp"])) / 2 for row in run.rows}
    if jax.__version__ in APART:
        assert measured == {**expected, **APART[jax.__version__]}
    # In any version, a figure that is not the published one is JAX's doing.
    for row in run.rows:
        if measured[op := row["op_name"]] != expected[op]:
            assert float(row["subject_ulp"]) == pytest.approx(worst_bfloat16(op))


def test_only_a_preview_s_console_warns_of_tpus(opdiff):
    choice = ("mode=accuracy", "ops=[log,sin]", "dtypes=float32", "inputs=normal")
    assert "v2 to v5e, in ULP: log float32 4030.5\n" in opdiff(*choice, "path=like_tpu").out
    run = opdiff(*choice)
    assert "TPU" not in run.out
    assert "not measured in this run" in (run.folder / "output/reports/precision_report.md").read_text()
