"""Kernels that crash or hang, and drivers that are stopped, on opdiff's own Ray."""

import os
import signal
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.runs import PLANTED, Command, dump_arrays, wait_until

BUSY_AT_FIRST = """import os, pathlib, jax
OPS, marker = (), pathlib.Path(__file__).with_name("was busy")
def busy():
    marker.touch()
    raise RuntimeError("ABORTED: The TPU is already in use by process with pid 7.")
if "OPDIFF_SLOT" in os.environ and not marker.exists():
    jax.devices = busy
"""


def test_a_case_that_kills_or_hangs_its_worker_costs_one_row(tmp_path):
    cases = (
        "cases=[hangs/*,segfaults/*,killed_once/*,div/default/int64/4099/*,sum_of_products/rank_7_axis_2/*]"
    )
    marker = tmp_path / "killed"
    command = Command(
        tmp_path, PLANTED, cases, "timeout=5", "fail_on=diff", environment={"PLANTED_MARKER": str(marker)}
    )
    run = command.finish()
    assert run.code == 1 and marker.exists()
    lost = {row["case_id"]: row for row in run.rows if row["status"] in ("crash", "timeout")}
    sigfpe = lost.pop("div/default/int64/4099/overflowing_quotient", None)
    fused = lost.pop("sum_of_products/rank_7_axis_2/float32/3x1x2x4x5x9x17/normal", None)
    assert (fused is not None) == (version("jax") == "0.10.2")
    assert {case: row["status"] for case, row in lost.items()} == {
        "hangs/default/float32/64/special": "timeout",
        "segfaults/default/float32/64/special": "crash",
    }
    assert all(row["error_msg"].startswith("subject: ") for row in lost.values())
    if version("torch").startswith("2.13."):
        assert sigfpe["status"] == "crash" and "baseline: killed its process (Floating" in sigfpe["error_msg"]
        assert ("div", "crash", "baseline") in run.verdicts
    assert {row["status"] for row in run.rows if row["op_name"] == "killed_once"} == {"exact"}
    assert list(dump_arrays(run.dump)) == [row["case_id"] for row in run.rows]
    crashes = [one for one in run.findings if one["cause"] == "crash" and one["op_name"] != "segfaults"]
    assert [one["reproduces"] for one in crashes] == ["True"] * (bool(sigfpe) + bool(fused))
    assert "A worker died" not in run.out + run.err
    assert "Segmentation fault" in (tmp_path / "output/reports/opdiff.log").read_text()
    assert not command.survivors()


def test_a_poisoned_device_costs_one_row_and_a_busy_chip_is_waited_for(tmp_path):
    (tmp_path / "busy.py").write_text(BUSY_AT_FIRST)
    choice = ("plugins=[tests.planted,busy]", "ops=[healthy,poisons,off_by_5]", "cluster.workers=1")
    run = Command(tmp_path, "mode=accuracy", "investigate=0", "fail_on=diff", *choice).finish()
    (lost,) = (row for row in run.rows if row["status"] not in ("exact", "close"))
    assert run.code == 1 and (lost["case_id"], lost["status"]) == (
        "poisons/default/float32/64/special",
        "crash",
    )
    assert "left its device unusable" in lost["error_msg"] and "ILLEGAL_ADDRESS" in lost["error_msg"]
    assert (tmp_path / "was busy").exists()


def test_a_stopped_run_leaves_no_process_and_goes_on(tmp_path, opdiff):
    arguments = (PLANTED, "mode=jax-only", "ops=slow", "cluster.workers=1")
    opdiff("ops=neg", "out=first")  # On a busy machine, this process's imports would outlast the run below.
    command = Command(tmp_path, *arguments)
    command.wait_for_shards(1)
    opdiff("ops=neg").refused("another opdiff run")
    os.killpg(command.process.pid, signal.SIGINT)
    run = command.finish()
    assert run.code == 3 and "Traceback" not in run.err and "goes on" in run.err
    assert not command.survivors() and not run.dump.exists()

    command = Command(tmp_path, *arguments)
    command.wait_for_shards(len(command.finished_shards()) + 1)
    marks = [Path(one.path) for one in psutil.Process(command.process.pid).open_files()]
    temporary = [mark.parent for mark in marks if mark.name.startswith(".opdiff.scratch")]
    command.process.kill()
    command.finish()
    wait_until(lambda: not command.survivors(), "Ray's processes end")

    finished = len(command.finished_shards())
    run = opdiff(*arguments)
    assert "going on from" in run.err and finished >= 2
    assert len(temporary) == 2 and not any(folder.exists() for folder in temporary)
    assert list(dump_arrays(run.dump)) == [row["case_id"] for row in run.rows]
    assert [path.name for path in run.dump.parent.iterdir()] == ["dump.h5"]


def test_a_replay_outlasts_its_dumps_removal_and_refuses_a_change_within_it(tmp_path, opdiff):
    recorded = opdiff(PLANTED, "mode=jax-only", "ops=slow")
    count, whole = len(recorded.rows), recorded.dump.read_bytes()
    arguments = (PLANTED, "mode=replay", "cluster.workers=1")

    command = Command(tmp_path, *arguments)
    command.wait_for_shards(1)
    recorded.dump.unlink()
    assert [row["status"] for row in command.finish().rows] == ["exact"] * count

    recorded.dump.write_bytes(whole)
    command = Command(tmp_path, *arguments)
    command.wait_for_shards(1)
    os.truncate(recorded.dump, len(whole) // 2)
    command.finish().refused("output/dumps/dump.h5", "Copy or record it again")


def test_workers_have_the_priority_of_the_command(tmp_path):
    (tmp_path / "niceness.py").write_text(
        "import os, pathlib\nOPS = ()\n"
        "pathlib.Path('worker' if 'OPDIFF_SLOT' in os.environ else 'driver').write_text(str(os.nice(0)))\n"
    )
    arguments = ("plugins=niceness", "mode=jax-only", "cases=neg/default/float32/7/normal")
    assert Command(tmp_path, *arguments, launcher=("nice", "-n", "2")).finish().rows
    assert (tmp_path / "worker").read_text() == (tmp_path / "driver").read_text() == str(os.nice(0) + 2)
