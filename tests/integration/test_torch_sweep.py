"""PyTorch as the subject of an op sweep. `torch.compile` is in tests/extras."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from opdiff.cases import Case
from opdiff.engine.kinds.catalogue import judge_op
from opdiff.judge import Blame, WhatChanged
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.program import OpProgram
from opdiff.runners.torch_runner import TorchRunner
from opdiff.settings import RunnerSpec
from tests.runs import PLANTED

TORCH, EAGER = "framework=torch", "torch:cpu:eager"
FEW = (PLANTED, "ops=[healthy,off_by_20,wrong_twin]", "inputs=normal")
DISPUTED = (
    "cases=[softplus/default/float??/4099/uniform,convert_element_type/to_float8_e4m3fn/float32/4099/wide,"
    "jnp.var/defaults/*,jnp.heaviside/default/float32/*/special,promote_scalar/int/float64/*/normal]"
)
MIRROR = {"subject": "baseline", "baseline": "subject"}


@pytest.mark.parametrize("mode", ["compare", "accuracy"])
def test_alone_it_is_held_to_the_truth(opdiff, mode):
    run = opdiff(TORCH, f"mode={mode}", *FEW)
    assert {(row["subject"], row["baseline"]) for row in run.rows} == {(EAGER, "")}
    assert run.verdicts == {("wrong_twin", "accuracy", "subject")}
    assert "PyTorch is wrong" in run.out and "JAX" not in run.out
    assert run.dump.exists() == (mode == "compare")


def test_against_jax_each_side_is_blamed_for_its_own_misses(opdiff):
    wanted = {("wrong_twin", "accuracy", "subject"), ("off_by_20", "accuracy", "baseline")}
    assert opdiff(TORCH, "baseline=jax", *FEW).verdicts == wanted
    opdiff("mode=record", *FEW)
    replay = opdiff(TORCH, "mode=replay", PLANTED)
    assert replay.verdicts == wanted and "got worse" not in replay.out
    opdiff(TORCH, "mode=record", *FEW)
    assert opdiff("mode=replay", PLANTED).verdicts == {
        (op, cause, MIRROR[side]) for op, cause, side in wanted
    }


def test_its_own_dump_shows_only_what_changed(opdiff, monkeypatch):
    opdiff(TORCH, "mode=record", *FEW)
    assert {row["status"] for row in opdiff(TORCH, "mode=replay", PLANTED).rows} == {"exact"}
    before = torch.__version__
    monkeypatch.setattr(torch, "__version__", "99.0")
    monkeypatch.setattr(torch, "neg", lambda x: x * -1.001)
    run = opdiff(TORCH, "mode=replay", PLANTED, "ops=healthy")
    assert run.verdicts == {("healthy", "accuracy", "subject")}
    assert "PyTorch 99.0 is wrong" in run.out and f"in the dump: PyTorch {before}" in run.out
    assert "1 got worse" in run.out


def test_a_known_entry_is_not_stale_where_two_pytorch_runners_agree(opdiff, tmp_path):
    opdiff(TORCH, *FEW, "accept=accepted.yaml")
    assert opdiff(TORCH, *FEW, "known=accepted.yaml", "fail_on=diff").code == 0
    entry = "{op: wrong_twin, cause: accuracy, reason: planted}"
    (tmp_path / "known.yaml").write_text(f"format_version: 1\nknown: [{entry}]")
    assert opdiff(TORCH, "mode=replay", PLANTED, "known=known.yaml", "fail_on=diff").code == 0


def test_where_pytorch_defines_an_op_otherwise_it_is_never_blamed(opdiff):
    def found(run, names):
        return {(one["op_name"], one["cause"], names.get(one["blame"], one["blame"])) for one in run.findings}

    usual = found(opdiff(DISPUTED), MIRROR)
    assert len({op for op, _, blame in usual if blame == "neither"}) == 5
    assert found(opdiff(TORCH, "baseline=jax", DISPUTED), {}) == usual
    alone = opdiff(TORCH, DISPUTED)
    assert [(one["op_name"], one["cause"]) for one in alone.findings] == [("jnp.var", "unchecked")]


@pytest.mark.parametrize("name", ["jnp.var", "jnp.histogram", "jax.scipy.linalg.qr"])
def test_two_pytorch_runners_are_compared_where_the_truth_means_something_else(name):
    op = BUILT_IN[name]
    shape = (op.variant("defaults").shapes or op.shapes).quick[0]
    inputs = op.inputs(case := Case(name, "defaults", "float32", shape, "normal"), 0)
    outputs = TorchRunner(RunnerSpec("torch", path="eager")).run(OpProgram(op, case), inputs).outputs
    question = WhatChanged().between(EAGER, EAGER)
    assert not judge_op(op, case, inputs, [outputs, outputs], question).faults
    changed = [one * np.float32(1.5) for one in outputs]
    faults = judge_op(op, case, inputs, [changed, outputs], question).faults
    assert faults and {one.blame for one in faults} <= {Blame.NEITHER, Blame.UNKNOWN}


def test_a_convention_between_the_frameworks_excuses_no_change_in_pytorch(opdiff, monkeypatch):
    opdiff(TORCH, "mode=record", "cases=promote_scalar/int/float64/*/normal")
    monkeypatch.setattr(torch.Tensor, "__add__", lambda x, y: torch.add(x, y).float())
    assert opdiff(TORCH, "mode=replay").verdicts == {("promote_scalar", "dtype", "neither")}


def test_an_op_with_no_twin_fails_a_gate_only_if_it_was_named(opdiff):
    named = opdiff(TORCH, "ops=[neg,jit_scalar]", "dtypes=int32", "inputs=normal", "fail_on=diff")
    assert named.code == 1 and "PyTorch has no twin of jit_scalar" in named.out
    among = opdiff(TORCH, "ops=[neg,jit_scala?]", "dtypes=int32", "inputs=normal", "fail_on=diff")
    assert among.code == 0
    assert {(row["op_name"], row["status"]) for row in among.rows} == {
        ("neg", "exact"),
        ("jit_scalar", "unsupported"),
    }
    listed = opdiff(TORCH, "mode=list", "categories=promotion").out
    assert "promote_scalar" in listed and "jit_scalar" not in listed


def test_vmap_really_runs_the_batch(opdiff, monkeypatch):
    is_batched = torch._C._functorch.is_batchedtensor
    monkeypatch.setattr(torch, "neg", lambda x: x if is_batched(x) else -x)
    choice = ("variants=default", "dtypes=f32", "inputs=normal", "transforms=[none,vmap]")
    run = opdiff(TORCH, "baseline=jax", PLANTED, "ops=[healthy,dynamic_slice]", *choice)
    assert {(one["op_name"], one["transform"], one["cause"], one["blame"]) for one in run.findings} == {
        ("healthy", "vmap", "accuracy", "subject"),
        ("dynamic_slice", "vmap", "unchecked", ""),
    }


def test_an_eager_chain_is_not_its_own_baseline(opdiff):
    rows = opdiff(TORCH, "baseline=jax", "categories=chain", "dtypes=f32", "inputs=normal").rows
    assert {row["baseline"] for row in rows} == {"jax:cpu:jit"}
    assert all(row["subject_ulp"] and row["status"] in ("exact", "close") for row in rows)


def test_a_finding_has_a_remedy_and_a_script_without_jax(opdiff, monkeypatch):
    monkeypatch.setattr(torch, "neg", lambda x: torch.mul(x, -1.001 if x.dtype == torch.float32 else -1))
    run = opdiff(TORCH, PLANTED, "ops=healthy", "inputs=normal", "investigate=60")
    (finding,) = run.findings
    assert finding["remedy"].startswith("compute in float64") and finding["reproduces"] == "True"
    script = run.folder / "output/reports" / finding["repro"]
    assert "jax" not in script.read_text().lower() and "np.full((1,)" in script.read_text()
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert ended.stderr.startswith("accuracy: ")


def test_an_exhaustive_range_runs_pytorch_and_not_jax(opdiff):
    (row,) = opdiff(TORCH, PLANTED, "cases=off_by_20/*/float32/*/exhaustive@3f", "screen=auto").rows
    assert (row["subject"], row["status"], float(row["subject_ulp"])) == (EAGER, "exact", 0)
    opdiff(TORCH, "screen=device").refused("screen=host")
