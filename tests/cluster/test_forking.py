"""Workers that are forked from one process, against those that import their libraries themselves."""

from contextlib import suppress
from importlib.metadata import version

import psutil

from tests.runs import Command, dump_arrays, wait_until

# Long sums, whose order depends on the number of threads.
SUMS = "reduce_sum/*/float32/*/normal"
KILLS_PYTORCH = "div/default/int64/4099/overflowing_quotient"
ANY_NODE = {"subject_node": "", "baseline_node": ""}


def forked_workers(command):
    with suppress(psutil.Error):
        for child in psutil.Process(command.process.pid).children():
            if "opdiff.engine.cluster.forking.server" in child.cmdline():
                return child.children()
    return []


def test_a_forked_worker_gives_the_results_of_a_new_process_and_is_replaced_if_it_dies(tmp_path):
    command = Command(tmp_path, f"cases=[{SUMS},{KILLS_PYTORCH}]", "investigate=0")
    wait_until(lambda: forked_workers(command), "a worker is forked")
    run = command.finish()
    rows, arrays = {row["case_id"]: row for row in run.rows}, dump_arrays(run.dump)
    crash = rows.pop(KILLS_PYTORCH)
    del arrays[KILLS_PYTORCH]
    assert crash["status"] == "crash" or not version("torch").startswith("2.13.")
    assert not command.survivors()

    (tmp_path / "empty.py").write_text("OPS = ()")  # With a plugin, nothing is forked.
    plain = Command(tmp_path, f"cases=[{SUMS}]", "investigate=0", "plugins=empty", "cache_dir=null").finish()
    assert dump_arrays(plain.dump) == arrays
    assert [row | ANY_NODE for row in plain.rows] == [row | ANY_NODE for row in rows.values()]


def test_a_killed_driver_leaves_neither_the_server_nor_its_workers(tmp_path):
    command = Command(tmp_path, "mode=jax-only")
    wait_until(lambda: forked_workers(command), "a worker is forked")
    command.process.kill()
    command.finish()
    wait_until(lambda: not command.survivors(), "all processes end")


def test_an_import_that_fails_in_the_server_is_reported_by_a_new_process(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch is missing')")
    Command(tmp_path, "cases=neg/default/float32/7/normal").finish().refused("libtorch is missing")
