"""The record of an equation or of a whole model: its verdict, and the cells that it adds to a row."""

from collections.abc import Sequence
from dataclasses import replace

from opdiff.cases import DTYPES, WHOLE_MODEL, Array
from opdiff.checks.kernel.changes import RETRACED, judge_change
from opdiff.checks.kernel.equation import Kernel
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.kernel.outputs import judge_outputs
from opdiff.engine.kinds.outcomes import decide
from opdiff.engine.models.encoding import facts_from_json
from opdiff.judge import FAILURES, Cause, Diagnosis, Question, Status, Verdict
from opdiff.judge.apart import harmful
from opdiff.judge.truth import PAIR_STEP
from opdiff.report.schema import Row
from opdiff.settings import Tolerance
from opdiff.store import Outcome, Record

_GROSS = (Cause.NAN, Cause.INF, Cause.VALUE, Cause.SHAPE, Cause.DTYPE)
Results = Sequence[Sequence[Array]]


class StoredEquation:
    def __init__(self, record: Record, question: Question, facts: Facts | None = None) -> None:
        """A capture passes the `facts` that it has. Otherwise they are read from the record."""
        assert record.equation is not None
        self._inputs, self._question = record.inputs, question
        self.facts = facts or facts_from_json(record.equation.facts)
        self.export, self.references, self.live = (
            record.equation.program,
            record.equation.references,
            record.equation.live,
        )

    @property
    def _tolerance(self) -> Tolerance:
        """The tolerance for whole outputs."""
        tolerance = self._question.tolerance
        is_in_pairs = (
            any(self._question.float_pairs) and self.facts.x64 and "float32" not in self.facts.outputs
        )
        return replace(tolerance, ulp32=tolerance.ulp32 * PAIR_STEP) if is_in_pairs else tolerance

    def judge(self, inputs: Sequence[Array], results: Results) -> Verdict:
        if self.facts.primitive == WHOLE_MODEL:
            return judge_outputs(results, self.references, self._tolerance, self.facts)
        return Kernel(self.facts, self.references).judge(inputs, results, self._question)

    def live_verdict(self, before: Outcome | None = None) -> Verdict:
        """The verdict on what the user's own program gave, against the truth or an earlier dump."""
        if not self.live:
            return Verdict(Status.UNSUPPORTED, note=self.facts.unexported)
        if before and before.outputs and self.facts.primitive in (WHOLE_MODEL, RETRACED):
            results = [self.live, before.outputs]
            return judge_change(results, self.references, self._tolerance, self.facts)
        return decide(self._inputs, Outcome(Status.RECORDED, self.live), before, self.judge)

    def with_captured(self, verdict: Verdict) -> Verdict:
        """What the capture found holds whether or not the program ran here."""
        faults = tuple(self.facts.faults if self._question.judges else ())
        if self.facts.unchecked:
            return Verdict.not_checked(self.facts.note)
        if not self.facts.is_equation:
            judged = Verdict(Status.CLOSE, figures={"all_close": True})
            verdict = judged if self._question.judges else Verdict(Status.RECORDED)
        elif self.facts.is_dead and verdict.status in (Status.DIFF, Status.UNSUPPORTED):
            verdict = Verdict(
                Status.CLOSE, (), {**verdict.figures, "all_close": True}, "no output depends on it"
            )
        elif verdict.status is Status.UNSUPPORTED:
            # A model has this equation, so a missing kernel leaves it unchecked too.
            verdict = replace(verdict, unchecked=verdict.note if self.facts.computes else "")
        elif any(one.diagnosis is Diagnosis.PORT for one in faults):
            # The two sides compute different things, so the truth of one cannot blame the other.
            verdict = replace(verdict, faults=tuple(one for one in verdict.faults if one.cause in FAILURES))
        note = "; ".join(filter(None, [verdict.note, self.facts.note]))
        if verdict.status in FAILURES:
            return replace(verdict, faults=(*verdict.faults, *faults), note=note)
        return replace(verdict.with_faults(faults), note=note)

    def cells(self, verdict: Verdict) -> Row:
        facts, diagnoses = self.facts, [fault.diagnosis for fault in verdict.faults]
        is_gross = any(one.cause in _GROSS for one in verdict.faults if one.diagnosis is Diagnosis.KERNEL)
        own = 1.0 if is_gross else verdict.figures.get("matrix_rel_fro_error", 0.0)
        harm = max(facts.harm, own if Diagnosis.KERNEL in diagnoses or facts.primitive == RETRACED else 0.0)
        inexact = [DTYPES[name] for name in facts.outputs if DTYPES[name].is_inexact]
        rounds = f" in round {', '.join(map(str, facts.rounds))}" if facts.rounds else ""
        return {
            "verdict": " ".join(dict.fromkeys(filter(None, diagnoses))),
            "source": facts.source,
            "stack": " < ".join(facts.stack) + rounds,
            "equation": facts.number,
            "function": facts.function,
            "module": facts.module,
            "run_error": facts.run_error,
            "share": facts.share if verdict.faults else None,
            **({"dtype": facts.harm_dtype} if facts.harm_dtype and Diagnosis.KERNEL not in diagnoses else {}),
            "harm": harm / harmful(inexact[0]) if inexact else float(bool(diagnoses)),
        }
