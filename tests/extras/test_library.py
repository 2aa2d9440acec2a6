"""The functions that people call: their defects, their names, their meanings and their bounds."""

from dataclasses import replace
from importlib.metadata import version

import jax.numpy as jnp
import pytest
from jax import lax

from opdiff.cases import Case
from opdiff.engine.kinds.catalogue import judge_op
from opdiff.engine.kinds.selection import check_names, plan
from opdiff.errors import Refusal
from opdiff.judge import Question
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.transforms.transformed import transformed
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import Limits, RunnerSpec, Selection, Suite
from tests.benchmarks.meanings import table
from tests.runs import ROOT

LIMITS = Limits(10**6, 2**27, 0, 0)
pinned = pytest.mark.skipif(
    version("jax") != "0.10.2" or not version("torch").startswith("2.13."),
    reason="JAX 0.10.2 and PyTorch 2.13 have these defects; later ones may not",
)


@pinned
@pytest.mark.parametrize(
    "finding",
    [
        "jnp.linalg.norm default none inf both",
        "jnp.linalg.norm large none accuracy baseline",
        "nn.group_norm channels_last none accuracy baseline",
        "jnp.sinc default none accuracy both",
        "jnp.sinc default grad accuracy subject",
    ],
)
def test_a_defect_is_found_with_its_blame(opdiff, finding):
    op, variant, transform, cause, blame = finding.split()
    run = opdiff("suite=library", f"ops={op}", f"variants={variant}", f"transforms={transform}", "dtypes=f32")
    assert (op, cause, blame) in run.verdicts


def test_each_other_meaning_is_one_finding_whose_cure_agrees(opdiff):
    run = opdiff("suite=library", "variants=defaults*,like_torch*", "transforms=none")
    meanings = [(op.name, one.name) for op in BUILT_IN.values() for one in op.variants if one.difference]
    assert sorted((one["op_name"], one["variant"]) for one in run.findings) == sorted(meanings)
    assert {one["blame"] for one in run.findings} == {"neither"}
    cured = [row for row in run.rows if row["variant"].startswith("like_torch")]
    assert len(cured) == len(meanings) and {row["torch_missing"] for row in cured} == {"False"}
    assert table(run.findings) in (ROOT / "docs/library.md").read_text()


def test_a_script_calls_the_function_by_its_name(opdiff):
    run = opdiff("ops=var", "variants=defaults", "investigate=60")
    (finding,) = run.findings
    text = (run.folder / "output/reports" / finding["repro"]).read_text()
    assert finding["reproduces"] == "True" and "jnp.var(x0)" in text and "torch.var(x0)" in text


def test_every_op_runs_and_has_a_truth(opdiff):
    choice = "inputs=normal", "variants=default", "transforms=none", "dtypes=f32,i32,c64,bool"
    rows = opdiff("suite=library", *choice).rows
    assert len({row["op_name"] for row in rows}) >= 250
    assert [row["case_id"] for row in rows if row["error_msg"] or row["unchecked"]] == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((name, "jnp.var") for name in ("jnp.var", "jax.numpy.var", "torch.var", "var", "VAR")),
        *((name, "jax.nn.gelu") for name in ("F.gelu", "torch.nn.functional.gelu")),
        ("gelu", "gelu"),
        ("median", "jnp.median"),
        ("matmul", "jnp.matmul"),
        ("jnp.sin", "sin"),
        ("F.group_norm", "nn.group_norm"),
    ],
)
def test_any_name_finds_it(typed, meant):
    assert meant in check_names(Selection(ops=(typed,)), BUILT_IN).ops


def test_a_plugin_s_name_wins_and_an_unknown_one_points_to_model():
    ops = {**BUILT_IN, "log10": replace(BUILT_IN["log"], name="log10")}
    assert check_names(Selection(ops=("log10", "sigmoid")), ops).ops[0] == "log10"
    with pytest.raises(Refusal, match="model=") as refusal:
        check_names(Selection(ops=("ctc_loss",)), BUILT_IN)
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize("selection", [Selection(), Selection(ops=("*sum*",)), Selection(cases=("*/wide",))])
def test_the_default_run_and_its_globs_do_not_grow(selection):
    assert not [case for case in plan(selection, BUILT_IN, LIMITS) if BUILT_IN[case.op].in_library]


def test_factorisations_and_casts_have_derivatives():
    cases = plan(Selection(Suite.LIBRARY), BUILT_IN, LIMITS)
    wanted = {"jnp.astype", *(f"jnp.linalg.{name}" for name in ("cholesky", "qr", "eigh", "svd", "solve"))}
    assert wanted <= {case.op for case in cases if case.transform == "grad"}


def rms_norm(x, weight, epsilon=1e-5):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon) * weight).astype(x.dtype)


@pytest.mark.parametrize(
    ("function", "family", "is_right"),
    [
        (rms_norm, "normal", True),
        (rms_norm, "special", True),
        (lambda x, weight: 1.1 * rms_norm(x, weight), "normal", False),
        (lambda x, weight: rms_norm(x, weight, 0.0), "special", False),
    ],
)
def test_the_bound_of_a_bfloat16_gradient_bites(function, family, is_right):
    op = transformed(replace(BUILT_IN["rms_norm"], jax=function), "grad")
    case = Case("rms_norm", "default", "bfloat16", "33x7", family, "grad")
    inputs = op.inputs(case, 42)
    outputs = JaxRunner(RunnerSpec()).run(OpProgram(op, case), inputs).outputs
    assert bool(judge_op(op, case, inputs, [outputs], Question()).faults) != is_right
