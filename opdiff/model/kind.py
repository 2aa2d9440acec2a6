"""The kinds of case that are an equation of a model, or the whole model in one program."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from jax import lax

from opdiff.cases import DTYPES, Array, Case
from opdiff.errors import Refusal, Unchecked, first_line
from opdiff.judge import FAILURES, Diagnosis, Fault, Verdict
from opdiff.kinds.kind import Request
from opdiff.kinds.program_case import Arrays, ProgramCase
from opdiff.kinds.selection import check_size
from opdiff.kinds.sides import Side, instabilities
from opdiff.model.facts import Facts
from opdiff.model.stored import StoredEquation
from opdiff.model.task import CaptureTask
from opdiff.ops.catalogue import BUILT_IN
from opdiff.report.equations import EquationFinding
from opdiff.report.schema import Row
from opdiff.runners import jax_export
from opdiff.runners.program import FunctionProgram, Program
from opdiff.settings import Mode, Settings
from opdiff.store import Entry, Excerpt, Outcome, Record, Site
from opdiff.worker.context import Context
from opdiff.worker.task import Task


class EquationCase(ProgramCase):
    """Run as its stored export."""

    finding_type = EquationFinding
    stored: Record

    @classmethod
    def capture_task(cls, settings: Settings) -> Task[Path] | None:
        return (
            CaptureTask.of(settings, Excerpt())
            if settings.model and settings.mode is not Mode.REPLAY
            else None
        )

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return bool(entry.facts)

    @classmethod
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        if settings.subject.previewed_chip:
            raise Refusal(f"a model is previewed from its source: model=... path={settings.subject.path}.")
        check_size(entry, settings.limits, "model_bytes")
        Facts.from_json(entry.facts)

    def __init__(self, context: Context, request: Request, case: Case) -> None:
        super().__init__(context, request, case)
        self.category, self.equation = self.stored.category, StoredEquation(self.stored, self.question)

    @cached_property
    def program(self) -> FunctionProgram:
        facts, operands = self.equation.facts, [one[0, ...] for one in self.stored.inputs]
        function = partial(_call, self.equation.export, facts.unexported)
        return FunctionProgram(self.case.program, function, operands, {"jax_enable_x64": facts.x64})

    @property
    def subject_site(self) -> Site:
        return _as_export(super().subject_site)

    @property
    def baseline(self) -> Side | None:
        side = super().baseline
        return side and replace(side, site=_as_export(side.site))

    def inputs(self) -> Arrays:
        return self.stored.inputs

    def judge(self, inputs: Arrays, results: Sequence[Arrays]) -> Verdict:
        return self.equation.judge(inputs, results)

    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        assert self.stored.equation is not None
        # Without the source, the outputs of the user's own program are those of another machine.
        equation = self.stored.equation if self.request.model else replace(self.stored.equation, live=())
        params, site = json.dumps(self.program.options), _as_export(self.subject_site)
        return replace(
            self.stored, params=params, site=site, inputs=inputs, outcome=outcome, equation=equation
        )

    def row(self, verdict: Verdict) -> Row:
        verdict = self.equation.with_captured(verdict)
        return {
            **super().row(verdict),
            **self.equation.cells(verdict),
            "lacks_program": self.equation.export is None and self.equation.facts.is_equation,
        }

    def example(self, fault: Fault) -> tuple[Program, Arrays, Fault] | None:
        if fault.diagnosis is not Diagnosis.KERNEL and fault.cause not in FAILURES:
            return None
        return self._as_lax_call() or self.program, self.inputs(), fault

    def _as_lax_call(self) -> Program | None:
        """Unlike a stored program, a call to `lax` can be shrunk, amended and read."""
        facts, op = self.equation.facts, BUILT_IN.get(self.equation.facts.primitive)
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
            and not (facts.params or self.equation.references)
        ):
            return replace(program, jax=getattr(lax, facts.primitive), pointwise=True)
        return None


class LiveEquationCase(EquationCase):
    """Judged by what the user's own program gave in the capture, since an export may be lowered otherwise."""

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        has_one_runner = settings.mode in (Mode.ACCURACY, Mode.REPLAY)
        return bool(settings.model) and has_one_runner and settings.subject.path in ("jit", "eager")

    @classmethod
    def recapture_task(cls, settings: Settings, stored: Excerpt) -> Task[Path] | None:
        return CaptureTask.of(settings, stored)

    @property
    def subject_site(self) -> Site:
        return self.context.worker.sites[0]

    def verdict(self) -> Verdict:
        # Only the export can run again, to show an instability, and it is what a dump replays.
        inputs = self._inputs = self.inputs()
        exported = self._outcome = self.run_side(self.subject, inputs)
        with self.context.engine(self.case):
            verdict = self.equation.live_verdict(self.stored_outcome)
        return verdict.with_faults(instabilities(self.run_side, inputs, [(self.subject, exported)]))

    def row(self, verdict: Verdict) -> Row:
        return {**super().row(verdict), "lacks_program": False, "is_live": True}


def _as_export(site: Site) -> Site:
    return replace(site, runner=site.runner.replace(":jit", ":export"))


@lru_cache(maxsize=64)
def _loaded(artifact: bytes) -> Any:
    return jax_export.load(artifact)


def _call(artifact: Array | None, unexported: str, *operands: Any) -> Any:
    if artifact is None:
        raise Unchecked(f"no program was stored: {unexported}")
    try:
        return _loaded(artifact.tobytes())(*operands)
    except Exception as error:
        raise Unchecked(f"its program cannot be loaded here: {first_line(error)}") from error
