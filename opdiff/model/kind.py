"""The kind of case that is an equation of a model, or the whole model in one program."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from jax import lax

from opdiff.cases import DTYPES, WHOLE_MODEL, Array, Case
from opdiff.errors import first_line
from opdiff.judge import FAILURES, Cause, Diagnosis, Fault, Verdict
from opdiff.kinds.kind import Arrays, CaseKind, Request
from opdiff.kinds.selection import check_size
from opdiff.model.capture import CaptureTask
from opdiff.model.facts import Facts
from opdiff.model.formula import harmful
from opdiff.model.fusion import judge_outputs
from opdiff.model.kernel import Kernel
from opdiff.model.source import ModelSource
from opdiff.ops.catalogue import BUILT_IN
from opdiff.report.equations import EquationFinding
from opdiff.report.migration import fault_of
from opdiff.report.schema import Row
from opdiff.runners import jax_export
from opdiff.runners.program import FunctionProgram, Program
from opdiff.settings import Settings
from opdiff.store import Entry, Excerpt, Outcome, Record
from opdiff.worker.config import WorkerConfig
from opdiff.worker.context import Context
from opdiff.worker.task import Task

_GROSS = (Cause.NAN, Cause.INF, Cause.VALUE, Cause.SHAPE, Cause.DTYPE)


class EquationCase(CaseKind):
    finding_type = EquationFinding
    stored: Record

    @classmethod
    def capture_task(cls, settings: Settings) -> Task[Path] | None:
        if not settings.model:
            return None
        worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
        case, source = (
            Case(WHOLE_MODEL, "default", "bool", "scalar", "all"),
            ModelSource.named(settings.model),
        )
        return CaptureTask(
            worker, settings.timeout, (case,), Excerpt(), source, settings.tolerance, settings.limits
        )

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return bool(entry.facts)

    @classmethod
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        check_size(entry, settings.limits, "model_bytes")
        Facts.from_json(entry.facts)

    def __init__(self, context: Context, request: Request, case: Case) -> None:
        super().__init__(context, request, case)
        assert self.stored.equation is not None
        self.category, self._equation = self.stored.category, self.stored.equation
        self._facts = Facts.from_json(self._equation.facts)

    @cached_property
    def program(self) -> FunctionProgram:
        function = partial(_call, self._equation.program, self._facts.unexported)
        operands = [one[0, ...] for one in self.stored.inputs]
        return FunctionProgram(self.case.program, function, operands, {"jax_enable_x64": self._facts.x64})

    def inputs(self) -> Arrays:
        return self.stored.inputs

    def judge(self, inputs: Arrays, results: Sequence[Arrays]) -> Verdict:
        if self._facts.primitive == WHOLE_MODEL:
            return judge_outputs(results, self._equation.references, self.question.tolerance)
        return Kernel(self._facts, self._equation.references).judge(inputs, results, self.question)

    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        params = json.dumps(self.program.options)
        return replace(
            self.stored, params=params, site=self.context.worker.sites[0], inputs=inputs, outcome=outcome
        )

    def row(self, verdict: Verdict) -> Row:
        facts, verdict = self._facts, self._with_captured(verdict)
        diagnoses = [fault.diagnosis for fault in verdict.faults]
        is_gross = any(one.cause in _GROSS for one in verdict.faults if one.diagnosis is Diagnosis.KERNEL)
        own = 1.0 if is_gross else verdict.figures.get("matrix_rel_fro_error", 0.0)
        harm = max(facts.harm, own if Diagnosis.KERNEL in diagnoses else 0.0)
        inexact = [DTYPES[name] for name in facts.outputs if DTYPES[name].is_inexact]
        rounds = f" in round {', '.join(map(str, facts.rounds))}" if facts.rounds else ""
        return {
            **super().row(verdict),
            "verdict": " ".join(dict.fromkeys(filter(None, diagnoses))),
            "source": facts.source,
            "stack": " < ".join(facts.stack) + rounds,
            "equation": facts.number,
            "harm": harm / harmful(inexact[0]) if inexact else float(bool(diagnoses)),
            "lacks_program": self._equation.program is None,
        }

    def _with_captured(self, verdict: Verdict) -> Verdict:
        """What the capture found holds whether or not the program ran here."""
        faults = tuple(map(fault_of, self._facts.faults if self.question.judges else ()))
        note = "; ".join(filter(None, [verdict.note, self._facts.note]))
        if verdict.status in FAILURES:
            return replace(verdict, faults=(*verdict.faults, *faults), note=note)
        return replace(verdict.with_faults(faults), note=note)

    def example(self, fault: Fault) -> tuple[Program, Arrays, Fault] | None:
        if fault.diagnosis is not Diagnosis.KERNEL and fault.cause not in FAILURES:
            return None
        return self._as_lax_call() or self.program, self.inputs(), fault

    def _as_lax_call(self) -> Program | None:
        """Unlike a stored program, a call to `lax` can be shrunk, amended and read."""
        facts, op = self._facts, BUILT_IN.get(self._facts.primitive)
        program = replace(self.program, key=(*self.program.key, "lax"))
        if facts.primitive == "dot_general" and "precision" not in facts.params:
            numbers: Any = tuple(tuple(map(tuple, pair)) for pair in facts.params["dimension_numbers"])
            result = DTYPES[facts.outputs[0]].numpy
            return replace(
                program,
                jax=lambda x, y: lax.dot_general(x, y, numbers, preferred_element_type=result),
                resizable=True,
            )
        if (
            op
            and op.pointwise
            and hasattr(lax, facts.primitive)
            and not (facts.params or self._equation.references)
        ):
            return replace(program, jax=getattr(lax, facts.primitive), pointwise=True)
        return None


@lru_cache(maxsize=64)
def _loaded(artifact: bytes) -> Any:
    return jax_export.load(artifact)


def _call(artifact: Array | None, unexported: str, *operands: Any) -> Any:
    if artifact is None:
        raise NotImplementedError(f"no program was stored: {unexported}")
    try:
        return _loaded(artifact.tobytes())(*operands)
    except Exception as error:
        raise NotImplementedError(f"its program cannot be loaded here: {first_line(error)}") from error
