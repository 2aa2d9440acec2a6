"""Single ranges of the float32 sweep. A whole sweep is 256 of them, and belongs to the benchmarks."""

import math

import jax
import numpy as np
import pytest
from jax import lax

from opdiff.cases.ranges import RANGE_PATTERNS
from opdiff.report.published import published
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


def test_bfloat16_figures_equal_the_published_ones(opdiff):
    expected = {
        row["op"]: row["cpu"] for row in published() if row["dtype"] == "bfloat16" and row["op"] != "atan2"
    }
    run = opdiff(
        "mode=accuracy", "inputs=exhaustive", "dtypes=bf16", "variants=default", f"ops={','.join(expected)}"
    )
    assert {row["coverage"] for row in run.rows} == {"exhaustive"}
    measured = {row["op_name"]: math.ceil(2 * float(row["subject_ulp"])) / 2 for row in run.rows}
    # JAX 0.10.2 really differs in these two, at the edge of the subnormals.
    apart = {"asin": 255.0, "cbrt": 256.0} if jax.__version__ == "0.10.2" else {}
    assert measured == {**expected, **apart}
    for op, x in (("asin", -(2.0**-125) * (255 / 256)), ("cbrt", 2.0**-133)) if apart else ():
        assert on_mpfr(op, "bfloat16", x) > 100


def test_only_a_preview_s_console_warns_of_tpus(opdiff):
    choice = ("mode=accuracy", "ops=[log,sin]", "dtypes=float32", "inputs=normal")
    assert "v2 to v5e, in ULP: log float32 4030.5\n" in opdiff(*choice, "path=like_tpu").out
    run = opdiff(*choice)
    assert "TPU" not in run.out
    assert "not measured in this run" in (run.folder / "output/reports/precision_report.md").read_text()
