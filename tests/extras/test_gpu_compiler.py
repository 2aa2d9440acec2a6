"""XLA's GPU compiler, for real and without a card."""

import pytest

from opdiff.judge.truth import Rule
from opdiff.ops.catalogue import BUILT_IN
from opdiff.report.known_file import conventions
from tests.runs import Command

COMPILE = ("mode=lowering", "lowering.targets=cuda", "inputs=normal")


def compiled(folder, card, *arguments):
    return Command(folder, *COMPILE, f"lowering.gpu={card}", *arguments).finish()


@pytest.mark.parametrize("card", ["a100", "h100", "b200"])
def test_remarks_name_the_inexact_instructions(tmp_path, card):
    choice = ("ops=[add,div,sqrt,erfc,dot,cholesky,psum,eig]", "variants=default", "dtypes=f32")
    rows = {row["op_name"]: row for row in compiled(tmp_path, card, "cluster=inline", *choice).rows}
    assert {row["status"] for op, row in rows.items() if op != "eig"} == {"recorded"}
    assert rows["eig"]["status"] in ("recorded", "unsupported")
    assert rows["add"]["remarks"] == ""
    assert rows["div"]["remarks"] == "approximate: div.full.f32"
    assert rows["sqrt"]["remarks"] == "approximate: sqrt.approx.f32"
    assert "flushing: ex2.approx.ftz.f32" in rows["erfc"]["remarks"]
    assert "TF32" in rows["dot"]["remarks"] and "cusolver" in rows["cholesky"]["remarks"]


def test_the_conventions_cover_exactly_the_rounded_ops_with_approximate_instructions(tmp_path):
    ops = [op.name for op in BUILT_IN.values() if op.rule is Rule.ROUNDED]
    dtypes = ("float64", "float32", "bfloat16", "float16")
    choice = (f"ops=[{','.join(ops)}]", f"dtypes=[{','.join(dtypes)}]")
    rows = compiled(tmp_path, "h100", *choice).rows
    approximate = {(row["op_name"], row["dtype"]) for row in rows if "approximate" in row["remarks"]}
    entries = [one for one in conventions() if "jax:gpu:*" in one.runner and one.max_ulp]
    assert approximate == {
        (op, dtype) for one in entries for op in one.op for dtype in one.dtype if dtype in dtypes
    }


def test_a_program_that_kills_the_compiler_costs_one_row(tmp_path):
    choice = ("ops=[ragged_dot,neg]", "variants=default", "dtypes=[c64,f32]", "cluster.workers=1")
    statuses = {
        (row["op_name"], row["dtype"]): row["status"] for row in compiled(tmp_path, "h100", *choice).rows
    }
    assert statuses.pop(("ragged_dot", "complex64")) == "crash"
    assert set(statuses.values()) == {"recorded"}


def test_a_model_s_lines_get_the_remarks(tmp_path):
    model = "model=opdiff.examples.transformer:clean"
    run = Command(tmp_path, "cluster=inline", "mode=lowering", "lowering.gpu=h100", model).finish()
    assert {row["status"] for row in run.rows} == {"recorded"}
    divisions = [row for row in run.rows if row["op_name"] == "div"]
    assert any("transformer.py:" in row["source"] and "div.full.f32" in row["remarks"] for row in divisions)
    assert "TF32" in run.rows[-1]["remarks"]
