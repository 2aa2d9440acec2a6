"""The kinds of case that are an equation of a model, or the whole model in one program."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from jax import lax

from opdiff.cases import DTYPES, Array, Case
from opdiff.engine.kinds.kind import Captured, Request
from opdiff.engine.kinds.program_case import Arrays, ProgramCase
from opdiff.engine.kinds.selection import check_size
from opdiff.engine.kinds.sides import Side, instabilities
from opdiff.engine.models.encoding import facts_from_json
from opdiff.engine.models.records import Draft, Rerun, as_draws
from opdiff.engine.models.stored import StoredEquation
from opdiff.engine.models.task import CaptureTask
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Task
from opdiff.errors import Refusal, Unchecked, first_line
from opdiff.judge import FAILURES, Diagnosis, Fault, Status, Verdict
from opdiff.machine import memory_bytes
from opdiff.ops.catalogue import BUILT_IN
from opdiff.report.equations import EquationFinding
from opdiff.report.schema import Row
from opdiff.runners import jax_export
from opdiff.runners.base import failure
from opdiff.runners.device_errors import raise_if_out_of_memory, raise_if_poisoned
from opdiff.runners.program import FunctionProgram, Runnable, configured
from opdiff.settings import Mode, RunnerSpec, Settings
from opdiff.store import Entry, Excerpt, Outcome, Record, Site


class EquationCase(ProgramCase):
    """It is run as its stored export."""

    finding_type = EquationFinding
    runs_export = True
    stored: Record

    @classmethod
    def capture_task(cls, settings: Settings, request: Request) -> Task[Captured] | None:
        if not settings.model or settings.mode is Mode.REPLAY:
            return None
        return CaptureTask.of(
            settings, Excerpt(), None if settings.baseline else partial(cls.finished, request)
        )

    @classmethod
    def finished(cls, request: Request, context: Context, draft: Draft) -> Row:
        """The row of a case that has just been captured, while its arrays are at hand."""
        if request.keeps_arrays or cls.runs_export:
            draft = draft.exported()
        record = draft.record
        row = cls(replace(context, records={record.case: record}), request, record.case, draft).run()
        if not request.keeps_arrays:
            context.shard.add(draft.exported().record if row["faults"] else _without_arrays(record))
        return row

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return bool(entry.facts)

    @classmethod
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        if settings.subject.previewed_chip:
            raise Refusal(f"a model is previewed from its source: model=... path={settings.subject.path}.")
        check_size(entry, settings.limits, "model_bytes")
        # The file's own size does not bound a packed array. One in float64 is four times its bfloat16 twin.
        if (size := sum(one.size for one in entry.arrays if one.is_packed)) > min(
            8 * settings.limits.model_bytes, memory_bytes()
        ):
            raise Refusal(f"{entry.case.id} in the dump unpacks to {size} bytes. Raise limits.model_bytes.")
        facts_from_json(entry.facts)

    def __init__(self, context: Context, request: Request, case: Case, draft: Draft | None = None) -> None:
        """It has a `draft` if it has just been captured."""
        super().__init__(context, request, case)
        self.category, self.draft = self.stored.category, draft
        self.equation = StoredEquation(self.stored, self.question, draft.facts if draft else None)
        if runner := self.equation.facts.runner:
            self.question = request.question.between(
                runner, *([self.stored.site.runner] if self.stored_outcome else [])
            )

    @cached_property
    def program(self) -> FunctionProgram:
        facts, operands = self.equation.facts, [one[0, ...] for one in self.stored.inputs]
        function = partial(_call, self.equation.export, facts.unexported)
        program = FunctionProgram(self.case.program, function, operands, {"jax_enable_x64": facts.x64})
        return replace(program, torch=partial(_twin, self.equation.export, facts.unexported, self._platform))

    @property
    def _platform(self) -> str:
        """With its source, PyTorch computes where the user's tensors are."""
        runner = self.equation.facts.runner if self.request.model else ""
        return (runner or self.context.worker.sites[0].runner).split(":")[1]

    @property
    def subject_site(self) -> Site:
        if not (runner := self.equation.facts.runner):
            return self._site_of_jax(super().subject_site)
        return self.context.worker.site_of(f"torch:{self._platform}:{runner.rpartition(':')[2]}")

    def _site_of_jax(self, site: Site) -> Site:
        return _as_export(site)

    @property
    def subject(self) -> Side:
        """A stored program runs in its own framework, whichever the settings name."""
        worker, side = self.context.worker, super().subject
        if not self.equation.facts.runner:
            if side.runner.spec.framework != "jax":
                raise Refusal("the model is a JAX program, so leave out framework=torch.")
            return side
        backend = replace(worker.specs[0].backend, platform=self._platform)
        return replace(side, runner=worker.other_path(RunnerSpec("torch", backend, "eager")))

    @property
    def baseline(self) -> Side | None:
        side = super().baseline
        return side and replace(side, site=_as_export(side.site))

    def inputs(self) -> Arrays:
        return self.stored.inputs

    def run_side(self, side: Side, inputs: Arrays) -> Outcome:
        if self.draft and self.draft.export_options:
            with configured(self.draft.export_options):
                return super().run_side(side, inputs)
        if self.draft and (side.runner.spec.path == "jit" or self.equation.facts.runner):
            with suppress(Exception):  # The runner then says what is wrong.
                outputs = self.context.guarded(self.case, side.role, self.draft.shortcut)
                if outputs is not None:
                    return (
                        outputs
                        if isinstance(outputs, Outcome)
                        else Outcome(Status.RECORDED, as_draws(outputs))
                    )
        return super().run_side(side, inputs)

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

    def example(self, fault: Fault) -> tuple[Runnable, Arrays, Fault] | None:
        if fault.diagnosis is not Diagnosis.KERNEL and fault.cause not in FAILURES:
            return None
        return (
            (None if self.equation.facts.runner else self._as_lax_call()) or self.program,
            self.inputs(),
            fault,
        )

    def _as_lax_call(self) -> Runnable | None:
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
    """It is judged by what the user's own program gave, since an export may be lowered otherwise."""

    runs_export = False

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        has_one_runner = settings.mode in (Mode.ACCURACY, Mode.REPLAY)
        return (
            bool(settings.model) and has_one_runner and settings.subject.path in ("jit", "eager", "compile")
        )

    @classmethod
    def recapture_task(cls, settings: Settings, request: Request, stored: Excerpt) -> Task[Captured] | None:
        return CaptureTask.of(settings, stored, partial(cls.finished, request))

    def _site_of_jax(self, site: Site) -> Site:
        return site

    def verdict(self) -> Verdict:
        inputs = self._inputs = self.inputs()
        if self.request.keeps_arrays:  # The export is what a dump replays.
            self._outcome = self.run_side(self.subject, inputs)
        with self.context.engine(self.case):
            verdict = self.equation.live_verdict(self.stored_outcome)
        if not (self.draft and (rerun := self.draft.rerun)):
            return verdict
        first = Outcome(Status.RECORDED, self.equation.live)
        return verdict.with_faults(
            instabilities(lambda *_: self._again(rerun), inputs, [(self.subject, first)])
        )

    def _again(self, rerun: Rerun) -> Outcome:
        def run() -> Outcome:
            try:
                return Outcome(Status.RECORDED, as_draws(rerun()))
            except Exception as error:
                raise_if_poisoned(error)
                raise_if_out_of_memory(error)
                return failure(error, lacks_kernel=False)

        return self.context.guarded(self.case, "rerun", run)

    def row(self, verdict: Verdict) -> Row:
        return {**super().row(verdict), "lacks_program": False, "is_live": True}


def _without_arrays(record: Record) -> Record:
    assert record.equation is not None
    equation = replace(record.equation, program=None, references=(), live=())
    return replace(record, inputs=(), outcome=Outcome(Status.RECORDED), equation=equation)


def _as_export(site: Site) -> Site:
    return replace(site, runner=site.runner.replace(":jit", ":export"))


@lru_cache(maxsize=64)
def _loaded(artifact: bytes) -> Any:
    return jax_export.load(artifact)


def _twin(artifact: Array | None, unexported: str, platform: str) -> Callable[..., Any]:
    from opdiff.graph.torch.transcript import stored_function

    if artifact is None:
        raise Unchecked(f"no program was stored: {unexported}")
    try:
        return stored_function(artifact.tobytes(), "cuda" if platform == "gpu" else "cpu")
    except Exception as error:
        raise Unchecked(f"its program cannot be loaded here: {first_line(error)}") from error


def _call(artifact: Array | None, unexported: str, *operands: Any) -> Any:
    if artifact is None:
        raise Unchecked(f"no program was stored: {unexported}")
    try:
        return _loaded(artifact.tobytes())(*operands)
    except Exception as error:
        raise Unchecked(f"its program cannot be loaded here: {first_line(error)}") from error
