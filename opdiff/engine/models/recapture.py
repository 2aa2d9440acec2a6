"""Capturing a model beside an earlier dump of it, whose outputs become each record's baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases import WHOLE_MODEL, Array, dtype_of, identical
from opdiff.checks.kernel.changes import RETRACED
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.run import Run
from opdiff.engine.models.capture import Capture
from opdiff.engine.models.recorded import Recorded, RecordedEquation
from opdiff.engine.models.records import Draft, facts_of
from opdiff.errors import Refusal
from opdiff.graph import Graph, LoopWatch, Program, ShadowRun, Step, Value
from opdiff.graph.jax.op import EquationOp
from opdiff.graph.jax.streams import changed_option
from opdiff.graph.program import types_of
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import all_identical, error_of, norm_apart
from opdiff.settings import FRAMEWORKS

_MARGIN = 4
_DEPARTS = "departs"
"""The mark of a value that comes from steps which the dump lacks, with the number of the first."""


def on_recorded_arguments(program: Program, recorded: Recorded) -> Program:
    """The code that makes the arguments may itself give other bits on another version or chip."""
    before = recorded.whole.record.site.runner.partition(":")[0]
    if before != program.framework:
        raise Refusal(
            f"the dump is of a model in {FRAMEWORKS[before]}, and this one is not. "
            "Hold one program to another with baseline.model=."
        )
    if not (found := program.on_arguments(recorded.whole.inputs)):
        raise Refusal(
            "the model's arguments have other shapes or dtypes than those in the dump. "
            "Record it again, or hold one program to another with baseline.model=."
        )
    program, changed = found
    count = f"{sum(changed)} of its {len(changed)} arguments"
    note = f"{count} differ from the dump's, which were used in their place"
    program.notes = [*program.notes, *([note] if any(changed) else [])]
    return program


def recapture(capture: Capture, recorded: Recorded) -> None:
    graph, beside, before = capture.graph, _RunBeside(capture, recorded), recorded.whole
    with capture.program.source.blamed("cannot be run"):
        departures = [one.history.marks[_DEPARTS] for one in beside.run(graph) if one.has(_DEPARTS)]
        outputs, shadows = capture.plain_outputs(), before.references
        if not (len(outputs) == len(before.outputs) and all_identical(outputs, before.outputs)):
            run = Run.of(graph)
            shadows = [one.best for one in (run.in_float64 or run).outputs]
    # Where the two differ in float64 too, no truth can say which is better.
    has_truth = not before.outputs or _have_one_truth([outputs, before.outputs], [shadows, before.references])
    for facts, value, old, partner in beside.segments:
        draft = Draft.of(
            replace(facts, primitive=RETRACED), "default", [], [value.real], [value.best] * has_truth
        )
        capture.add(replace(draft, record=partner.as_baseline_of(draft.record, [old])))
    facts = beside.departures[min(departures)] if departures else Facts(WHOLE_MODEL, 0)
    draft = capture.whole_record(
        replace(facts, note="; ".join(capture.program.notes)), outputs, shadows if has_truth else []
    )
    capture.add(replace(draft, record=before.as_baseline_of(draft.record)))


def _have_one_truth(outputs: Sequence[Sequence[Array]], shadows: Sequence[Sequence[Array]]) -> bool:
    """Each list has the new side and the recorded one. Rounded literals keep two shadows a little apart."""
    if [one.shape for one in outputs[0]] != [one.shape for one in outputs[1]]:
        return False
    for ours, theirs, our_shadow, their_shadow in zip(*outputs, *shadows, strict=True):
        if dtype_of(ours).is_inexact and dtype_of(theirs).is_inexact:
            rounding = max(
                error_of(ours, our_shadow), error_of(theirs, their_shadow), dtype_of(ours).roundoff
            )
            is_noise = norm_apart(ours, our_shadow) > 1 and np.isfinite(ours).all()
            if norm_apart(our_shadow, their_shadow) > _MARGIN * rounding and not is_noise:
                return False
    return True


class _RunBeside(ShadowRun):
    """After an equation that the dump has, it goes on with the dump's outputs, so no change has victims."""

    def __init__(self, capture: Capture, recorded: Recorded) -> None:
        super().__init__(self._add)
        self._capture, self._recorded = capture, recorded
        self._partner: RecordedEquation | None = None
        self._own: list[Value] = []
        """The results of the latest step that has a partner in the dump."""
        self.departures: dict[int, Facts] = {}
        """By number, the equations whose results the dump lacks."""
        self.segments: list[tuple[Facts, Value, Array, RecordedEquation]] = []
        """For equations that the dump has in another form: the value in which they end, now and then."""

    def opens_round(self, watch: LoopWatch) -> bool:
        return self.rounds in self._recorded.rounds or not watch.opened

    def whole_round(self, body: Graph, arguments: list[Value]) -> list[Value]:
        return self.loops[body].in_one_program(body, arguments)

    def _add(self, step: Step) -> None:
        partner, self._partner = self._partner, None
        if not step.op.runs_kernel:
            return
        draft = self._capture.draft_of(replace(step, results=self._own) if partner else step)
        self._capture.add(replace(draft, record=partner.as_baseline_of(draft.record)) if partner else draft)

    def evaluate(self, step: Step) -> Sequence[Value]:
        if not (step.op.runs_kernel or step.op.is_random):
            return super().evaluate(step)
        # A key from another generator is still made by the same equation.
        params = {name: value for name, value in step.op.catalogue_params.items() if name != "impl"}
        partner = self._partner = self._recorded.take(step.op.name, params, step.reals)
        if partner is None:
            return [self._followed(step, value) for value in super().evaluate(step)]
        for value, before in zip(step.operands, partner.inputs, strict=True):
            facts = self.departures.get(value.history.marks.get(_DEPARTS, 0))
            if (
                facts
                and not identical(value.real, before)
                and all(one[0] is not facts for one in self.segments)
            ):
                self.segments.append((facts, value, before, partner))
        step.operands = list(map(Value, partner.inputs))
        self._own = list(map(Value, outputs := step.op.real(step.reals)))
        if isinstance(step.op, EquationOp) and (
            option := changed_option(step.op, step.reals, outputs, partner.outputs)
        ):
            fault = Fault(Cause.VALUE, Blame.NEITHER, reason="other stream", facts={"option": option})
            step.faults = [replace(fault, diagnosis=Diagnosis.PORT)]
        return (
            list(map(Value, partner.outputs)) if types_of(outputs) == types_of(partner.outputs) else self._own
        )

    def _followed(self, step: Step, value: Value) -> Value:
        if self._recorded.has(value.real):
            return Value(value.real)
        self.departures[step.number] = facts_of(step)
        return value.marked(_DEPARTS, step.number)
