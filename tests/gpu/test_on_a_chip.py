"""What must hold on a real GPU or TPU. Each run's reports stay in pytest's temporary folder."""

import math

import pytest

from opdiff.report.published import TPUS, published

EXAMPLE = "model=opdiff.examples.transformer"
PORT = ("model=opdiff.examples.port", "baseline.model=opdiff.examples.original:make")
UNCUT = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
HEALTHY = {"add", "sub", "mul", "neg", "sqrt", "reciprocal", "reduce_sum", "dot", "transpose", "iota"}


def ran_on(rows, column="subject"):
    return {row[column].split(":")[1] for row in rows if row[column]}


def wrong(run):
    """The ops in which the subject is blamed, in real dtypes."""
    findings = (one for one in run.findings if one["known"] == "False" and "complex" not in one["dtype"])
    return {one["op_name"] for one in findings if one["blame"] in ("subject", "both")}


def test_the_default_sweep_and_its_replay_on_the_cpu(on, chip):
    run = on(chip)
    rows = run.rows
    assert ran_on(rows) == {chip}
    assert not [row["case_id"] for row in rows if "opdiff itself" in row["error_msg"]]
    assert not wrong(run) & HEALTHY
    replay = on("cpu", "mode=replay")
    assert [row["case_id"] for row in replay.rows] == [row["case_id"] for row in rows]
    assert (ran_on(replay.rows), ran_on(replay.rows, "baseline")) == ({"cpu"}, {chip})
    assert not {op for op, *_ in replay.verdicts} & HEALTHY


def test_a_port(on, chip):
    port, original = PORT
    run = on(chip, f"{port}:make", original, "baseline.backend=cpu", **UNCUT)
    assert [one["source"].rpartition("/")[2] for one in run.findings] == ["port.py:12", "port.py:15"]
    assert on(chip, f"{port}:corrected", original, "baseline.backend=cpu", "fail_on=diff", **UNCUT).code == 0


def test_the_clean_model_has_no_finding_but_its_cut_dots(on, chip):
    assert not on(chip, "mode=accuracy", f"{EXAMPLE}:clean", **UNCUT).verdicts
    assert wrong(on(chip, "mode=accuracy", f"{EXAMPLE}:clean")) <= {"dot_general", "model"}


@pytest.mark.parametrize(
    ("fault", "op"),
    [("bad_kernel", "fast_tanh"), ("one_pass_variance", "sub"), ("overflowing_softmax", "exp")],
)
def test_a_planted_fault_ranks_first(on, chip, fault, op):
    findings = on(chip, "mode=accuracy", f"{EXAMPLE}:{fault}", **UNCUT).findings
    assert next(one["op_name"] for one in findings if one["known"] == "False") == op


def test_the_preview_is_far_nearer_to_the_chip_than_the_cpu_is(on, chip):
    if chip == "cpu":
        pytest.skip("NOT RUN: a CPU has no preview")
    choice = ("ops=dot", "variants=default", "dtypes=f32", "inputs=normal", "shapes=128x256__256x128")
    on(chip, "mode=record", *choice)
    (plain,), (preview,) = (on("cpu", "mode=replay", f"path={path}").rows for path in ("jit", f"like_{chip}"))
    assert 30 * float(preview["matrix_rel_fro_error"]) < float(plain["matrix_rel_fro_error"])


@pytest.mark.parametrize("op", ["exp", "log", "sqrt", "tanh"])
def test_an_exhaustive_sweep_gives_the_published_figure(on, chip, op):
    if (chip, op) == ("cpu", "exp"):
        pytest.skip("NOT RUN: JAX 0.10.2 misses the published figure on a CPU, as docs/exhaustive.md shows")
    run = on(chip, "mode=accuracy", f"ops={op}", "variants=default", "dtypes=f32", "inputs=exhaustive")
    (row,) = run.table("exhaustive_summary.csv")
    (figures,) = (one for one in published() if (one["op"], one["dtype"]) == (op, "float32"))
    columns = {"cpu": ["cpu"], "gpu": ["nvidia_gpu"], "tpu": TPUS}[chip]
    # The tables round up to half a ULP.
    assert math.ceil(2 * float(row["max_ulp"])) / 2 in [figures[column] for column in columns]
