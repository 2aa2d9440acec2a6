"""PyTorch as the subject, on two real backends."""

import platform

import pytest

from tests.explaining import at
from tests.models.in_torch import overflowing_sinh
from tests.runs import Command

TORCH = "framework=torch"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are kernels for x86")
def test_two_sets_of_cpu_kernels_on_ray(tmp_path):
    def run(kernels, *arguments):
        environment = {"ATEN_CPU_CAPABILITY": kernels}
        return Command(tmp_path, TORCH, "cluster.workers=1", *arguments, environment=environment).finish()

    assert run("default", "mode=record", "ops=[sinh,neg]", "dtypes=f32").code == 0
    replay = run("avx2", "mode=replay")
    assert "with ATEN_CPU_CAPABILITY=avx2" in replay.out and "with ATEN_CPU_CAPABILITY=default" in replay.out
    # The vector kernel overflows at 89, where the result still fits.
    assert replay.verdicts == {("sinh", "inf", "subject")}
    assert {row["status"] for row in replay.rows if row["op_name"] == "neg"} == {"exact"}
    assert replay.findings[0]["reproduces"] == "True"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are kernels for x86")
def test_a_model_is_replayed_on_other_kernels_without_its_source(tmp_path):
    def run(kernels, *arguments):
        return Command(tmp_path, *arguments, environment={"ATEN_CPU_CAPABILITY": kernels}).finish()

    assert run("default", "mode=record", "model=tests.models.in_torch:overflowing_sinh").code == 0
    found = run("avx2", "mode=replay", "trust_programs=true").findings[0]
    assert (found["op_name"], found["verdict"], found["blame"]) == ("sinh", "kernel", "subject")
    assert found["source"].endswith(at(overflowing_sinh)) and found["reproduces"] == "True"
