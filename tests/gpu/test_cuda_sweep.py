"""PyTorch as the subject of a sweep on CUDA."""

import pytest

TORCH = "framework=torch"
HEALTHY = ("ops=[add,mul,neg,sub,reduce_sum,dot,transpose,iota]", "dtypes=[f32,bf16]", "inputs=normal")


@pytest.fixture(autouse=True)
def no_tpu(chip):
    if chip == "tpu":
        pytest.skip("NOT RUN: PyTorch does not run on a TPU here")


def assert_passes(run, subject, baseline):
    assert {(row["subject"], row["baseline"]) for row in run.rows} == {(subject, baseline)}
    assert not run.verdicts
    judged = {row["op_name"] for row in run.rows if row["status"] in ("exact", "close")}
    assert judged == {row["op_name"] for row in run.rows}


def test_the_truth_and_a_replay_on_the_cpu(on, chip):
    assert_passes(on(chip, TORCH, *HEALTHY), f"torch:{chip}:eager", "")
    assert_passes(on("cpu", TORCH, "mode=replay"), "torch:cpu:eager", f"torch:{chip}:eager")


def test_cuda_against_the_cpu(on, chip):
    if chip == "cpu":
        pytest.skip("NOT RUN: the CPU is not compared with itself")
    assert_passes(on(chip, TORCH, "baseline.backend=cpu", *HEALTHY), "torch:gpu:eager", "torch:cpu:eager")


def test_compiled_against_eager(on, chip):
    run = on(chip, TORCH, "path=compile", "ops=[add,reduce_sum]", "variants=default", *HEALTHY[1:])
    assert_passes(run, f"torch:{chip}:compile", f"torch:{chip}:eager")


def test_a_planted_fault_has_a_script_for_the_chip(on, chip):
    run = on(chip, TORCH, "plugins=tests.planted", "ops=wrong_twin", "inputs=normal", "investigate=60")
    (finding,) = run.findings
    assert (finding["blame"], finding["reproduces"]) == ("subject", "True")
    script = (run.folder / "output/reports" / finding["repro"]).read_text()
    assert ('device="cuda"' in script) == (chip == "gpu")
