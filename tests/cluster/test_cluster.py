"""A cluster with GPU and TPU nodes that share no shard folder. The platform is overridden to the CPU."""

import random
import shutil
import time

import pytest

from tests.cluster.fake_cluster import FakeCluster
from tests.runs import PLANTED, ROOT, Command, dump_arrays, snapshot, wait_until

ON_CPU = "backend.platform=cpu"
FEW = ("ops=[exp2,neg,abs]", "dtypes=[float32,bfloat16]")
PIECE_BYTES = 1 << 23
SLOW = (PLANTED, "mode=jax-only", "ops=slow")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = FakeCluster(tmp_path_factory.mktemp("nodes"))
    try:
        cluster.add("gpu", num_gpus=1, resources={"accelerator_type:H100": 1})
        cluster.add("tpu", resources={"TPU": 1})
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def attach(cluster, tmp_path):
    return lambda *arguments: Command(
        tmp_path, "cluster=attach", "investigate=0", *arguments, environment=cluster.environment
    )


@pytest.fixture
def undisturbed(opdiff, tmp_path):
    opdiff(*SLOW, "out=undisturbed")
    return dump_arrays(tmp_path / "undisturbed/dumps/dump.h5")


def sites(rows, side):
    return {(row[side], row[f"{side}_resource"], row[f"{side}_node"].rpartition("/")[2]) for row in rows}


def assert_nodes_are_as_before(cluster):
    assert not [*cluster.folder.glob("[gt]pu/opdiff-shards-*")]
    wait_until(lambda: {"GPU", "TPU"} <= cluster.free().keys(), "the devices are free")
    wait_until(lambda: not cluster.workers_with_jax(), "no worker holds a device")


def test_record_on_gpu_then_replay_on_tpu(cluster, attach):
    gpu, tpu = ("jax:cpu:jit", "GPU", cluster.ids["gpu"]), ("jax:cpu:jit", "TPU", cluster.ids["tpu"])
    run = attach("mode=jax-only", "backend=gpu", "backend.accelerator_type=h100", ON_CPU, *FEW).finish()
    assert sites(run.rows, "subject") == {gpu}
    assert "GPU is reserved, but the numbers come from jax:cpu:jit" in run.err
    rows = attach("mode=replay", "backend=tpu", ON_CPU).finish().rows
    assert (sites(rows, "subject"), sites(rows, "baseline")) == ({tpu}, {gpu})
    assert {row["status"] for row in rows} == {"exact"} and len(rows) == len(dump_arrays(run.dump))
    assert_nodes_are_as_before(cluster)


def test_subject_and_baseline_on_different_nodes(cluster, attach, opdiff):
    both = ("backend=tpu", ON_CPU, "baseline.backend=gpu", "baseline.backend.platform=cpu")
    run = attach("-m", "baseline=torch,jax", *both, *FEW).finish()
    by_job = {job: [row for row in run.rows if row["job"] == f"baseline={job}"] for job in ("torch", "jax")}
    assert sites(run.rows, "subject") == {("jax:cpu:jit", "TPU", cluster.ids["tpu"])}
    assert sites(by_job["torch"], "baseline") == {("torch:cpu:eager", "GPU", cluster.ids["gpu"])}
    assert sites(by_job["jax"], "baseline") == {("jax:cpu:jit", "GPU", cluster.ids["gpu"])}
    assert {row["status"] for row in by_job["jax"]} == {"exact"}
    in_one_process = opdiff(*FEW).rows
    for column in ("case_id", "status", "subject_ulp", "baseline_ulp"):
        assert [row[column] for row in by_job["torch"]] == [row[column] for row in in_one_process]
    assert_nodes_are_as_before(cluster)


def test_a_shard_of_several_pieces_arrives_whole(attach, opdiff, tmp_path):
    large = ("mode=jax-only", "ops=neg", "dtypes=float32", "shapes=3000000", "inputs=normal")
    opdiff(*large, "out=inline")
    run = attach(*large, "backend=tpu", ON_CPU).finish()
    assert len(run.rows) == 1 and run.dump.stat().st_size > 2 * PIECE_BYTES
    assert dump_arrays(run.dump) == dump_arrays(tmp_path / "inline/dumps/dump.h5")


def test_a_model_file_that_only_the_driver_has(cluster, attach, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax, numpy\ndef make():\n    return (lambda x: jax.lax.exp2(x) + 1), (numpy.ones(9, 'f'),)\n"
    )
    run = attach("mode=jax-only", "model=net.py:make", "backend=tpu", ON_CPU).finish()
    assert [(row["op_name"], row["source"]) for row in run.rows] == [
        ("exp2", "net.py:3"),
        ("add", "net.py:3"),
        ("model", ""),
    ]
    assert sites(run.rows, "subject") == {("jax:cpu:export", "TPU", cluster.ids["tpu"])}
    assert_nodes_are_as_before(cluster)


def test_an_original_on_one_node_and_its_port_on_another(cluster, attach, tmp_path):
    for name in ("port.py", "original.py"):
        shutil.copy(ROOT / "opdiff/examples" / name, tmp_path)
    both = ("backend=tpu", ON_CPU, "baseline.backend=gpu", "baseline.backend.platform=cpu")
    run = attach("model=port.py:make", "baseline.model=original.py:make", *both).finish()
    assert [one["source"] for one in run.findings] == ["port.py:12", "port.py:15"]
    assert sites(run.rows, "subject") == {("jax:cpu:jit", "TPU", cluster.ids["tpu"])}
    assert sites(run.rows, "baseline") == {("torch:cpu:eager", "GPU", cluster.ids["gpu"])}
    assert_nodes_are_as_before(cluster)


def test_a_node_with_no_real_chip_is_refused_and_the_other_job_goes_on(attach):
    run = attach("-m", "mode=jax-only", "backend=gpu", "backend.platform=gpu,cpu", "ops=neg").finish()
    assert run.code == 2 and "job backend.platform=gpu failed" in run.err and "never falls back" in run.err
    assert {row["job"] for row in run.table("precision_report.csv")} == {"backend.platform=cpu"}
    assert [path.name for path in run.dump.parent.iterdir()] == ["backend.platform=cpu"]


def test_a_resource_that_no_node_has_is_refused_after_the_wait(attach, tmp_path):
    run = attach("backend=gpu", "backend.accelerator_type=A100", "cluster.wait=1", "ops=neg").finish()
    run.refused("no node has 1 GPU of type A100", "H100", "cluster.wait")
    assert not snapshot(tmp_path)


def test_a_worker_with_another_opdiff_is_refused(cluster, attach, tmp_path_factory):
    other = tmp_path_factory.mktemp("other")
    shutil.copytree(ROOT / "opdiff", other / "opdiff")
    (other / "opdiff/__init__.py").write_text('__version__ = "0.0.1"\n')
    cluster.add("old", {"PYTHONPATH": str(other)}, num_cpus=1)
    try:
        attach("mode=jax-only", "ops=neg").finish().refused("version 0.0.1", cluster.ids["old"])
    finally:
        cluster.kill("old")


def test_a_worker_with_other_contents_of_a_plugin_is_refused(cluster, attach, tmp_path, tmp_path_factory):
    theirs = tmp_path_factory.mktemp("theirs")
    for folder, sign in ((tmp_path, "-"), (theirs, "+")):
        (folder / "kernel.py").write_text(f"def run(x):\n    return {sign}x\n")
        (folder / "mine.py").write_text(
            "import sys\nsys.path.insert(0, __import__('os').environ.get('KERNELS', '.'))\nimport kernel\n"
            "from tests.planted import planted\nOPS = (planted('mine', kernel.run),)\n"
        )
    cluster.add("other", {"PYTHONPATH": f"{theirs}:{ROOT}", "KERNELS": str(theirs)}, num_cpus=1)
    try:
        attach("mode=record", "plugins=mine", "ops=mine").finish().refused("other contents of mine")
    finally:
        cluster.kill("other")


def test_a_node_killed_mid_run_costs_nothing(cluster, attach, undisturbed):
    cluster.add("preempted", resources={"TPU": 2})
    command = attach(*SLOW, "backend=tpu", ON_CPU)
    command.wait_for_shards(4)
    cluster.kill("preempted")
    run = command.finish()
    assert [row["case_id"] for row in run.rows] == list(undisturbed)
    assert {row["status"] for row in run.rows} == {"recorded"}
    assert {node for _, _, node in sites(run.rows, "subject")} == {
        cluster.ids["tpu"],
        cluster.ids["preempted"],
    }
    assert dump_arrays(run.dump) == undisturbed


def test_a_worker_lasts_while_it_has_nothing_to_do(cluster, attach):
    wait_until(lambda: not cluster.workers_with_jax(), "earlier workers have ended")
    both = ("baseline=jax", "baseline.backend=gpu", "baseline.backend.platform=cpu", "backend=tpu", ON_CPU)
    command, seen = attach(PLANTED, "ops=dawdles", "inputs=special", *both), set()
    while command.process.poll() is None:
        seen |= cluster.workers_with_jax()
        time.sleep(0.1)
    assert {row["status"] for row in command.finish().rows} == {"exact"}
    assert len(seen) == 2


def test_a_driver_killed_at_random_points_goes_on(cluster, attach, opdiff, undisturbed):
    old = opdiff("mode=jax-only", "ops=neg").dump
    old_bytes, chance, finished = old.read_bytes(), random.Random(4), 0
    for _ in range(2):
        command = attach(*SLOW, "backend=tpu", ON_CPU)
        command.wait_for_shards(finished := finished + chance.randint(1, 2))
        time.sleep(chance.uniform(0, 0.3))
        command.process.kill()
        command.finish()
        assert old.read_bytes() == old_bytes
    run = attach(*SLOW, "backend=tpu", ON_CPU).finish()
    assert "going on from" in run.err
    assert [row["case_id"] for row in run.rows] == list(undisturbed)
    assert dump_arrays(run.dump) == undisturbed
    assert old.with_name("dump.previous.h5").read_bytes() == old_bytes
    assert_nodes_are_as_before(cluster)
