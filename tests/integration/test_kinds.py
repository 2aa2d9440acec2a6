"""A new kind of case needs one class, and its place in the list."""

import jax.numpy as jnp
import numpy as np

from opdiff.cases import Case
from opdiff.engine.kinds.program_case import ProgramCase
from opdiff.engine.plan import workload
from opdiff.judge import Rule
from opdiff.judge.charted import charted
from opdiff.judge.expectation import Expectation
from opdiff.runners.program import FunctionProgram


class Doubling(ProgramCase):
    category, stores_arrays = "doubling", False

    @classmethod
    def plan(cls, selection, settings):
        return [Case("doubling", f"by_{factor}", "float32", "5", "normal") for factor in (2, 3)]

    @property
    def program(self):
        factor = int(self.case.variant[-1])
        return FunctionProgram(
            self.case.program, lambda x: jnp.multiply(x, factor), [], {"jax_enable_x64": False}
        )

    def inputs(self):
        return [np.arange(5, dtype=np.float32)[None]]

    def judge(self, inputs, results):
        return charted(
            Expectation(self.case.dtype, Rule.EXACT, lambda x: 2 * x, True), inputs, results, self.question
        )

    def record(self, inputs, outcome):
        return None


def test_a_new_kind_is_planned_judged_investigated_and_reported(opdiff, monkeypatch):
    monkeypatch.setattr(workload, "KINDS", (*workload.KINDS, Doubling))
    run = opdiff("mode=accuracy", "cases=neg/default/float32/7/normal", "investigate=60")
    assert [(row["op_name"], row["status"]) for row in run.rows] == [
        ("neg", "exact"),
        ("doubling", "exact"),
        ("doubling", "diff"),
    ]
    (finding,) = run.findings
    assert (finding["variant"], finding["blame"], finding["reproduces"]) == ("by_3", "subject", "True")


def test_a_new_kind_can_be_skipped_and_is_not_lowered(opdiff, monkeypatch, tmp_path):
    monkeypatch.setattr(workload, "KINDS", (*workload.KINDS, Doubling))
    (tmp_path / "known.yaml").write_text("known: [{reason: wrong, action: skip, variant: by_3}]")
    case = "cases=neg/default/float32/7/normal"
    assert [row["status"] for row in opdiff("mode=accuracy", case, "known=known.yaml").rows][1:] == [
        "exact",
        "known",
    ]
    assert [row["op_name"] for row in opdiff("mode=lowering", case).rows] == ["neg"]
