"""Capturing a model beside an earlier dump of it, whose outputs become each record's baseline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from opdiff.cases import WHOLE_MODEL, Array, dtype_of, identical
from opdiff.errors import Refusal
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.model import jaxprs, records
from opdiff.model.capture import Capture
from opdiff.model.changes import RETRACED
from opdiff.model.equation import stored_form
from opdiff.model.facts import Facts
from opdiff.model.formula import error_of, norm_apart
from opdiff.model.kernel import all_identical
from opdiff.model.recorded import Recorded, RecordedEquation, types_of
from opdiff.model.streams import changed_option
from opdiff.model.traced import Traced
from opdiff.model.value import Value
from opdiff.model.walk import Step, Walk
from opdiff.store import Record

_MARGIN = 4


def recapture(capture: Capture, traced: Traced, recorded: Recorded) -> None:
    traced, notes = _on_recorded_arguments(traced, recorded.whole.inputs)
    walk = _WalkBeside(capture, recorded)
    operands = capture.operands(traced)
    capture.compile_ahead(traced)
    departures = [
        one.history.departure for one in capture.walked(walk, traced, operands) if one.history.departure
    ]
    outputs, before = capture.jitted(traced), recorded.whole
    shadows = before.references
    if not (types_of(outputs) == types_of(before.outputs) and all_identical(outputs, before.outputs)):
        values = capture.walked(Walk(capture.source, programs=capture.programs), traced, operands)
        shadows = records.storable_outputs(traced, [one.best for one in values])
    # Where the two differ in float64 too, no truth can say which is better.
    has_truth = not before.outputs or _have_one_truth([outputs, before.outputs], [shadows, before.references])
    for record in walk.stretches:
        assert record.equation is not None
        equation = record.equation if has_truth else replace(record.equation, references=())
        capture.add(records.Draft(replace(record, equation=equation)))
    place = walk.departures[min(departures)] if departures else Facts(WHOLE_MODEL, 0)
    facts = replace(
        place, primitive=WHOLE_MODEL, number=capture.count + 1, note="; ".join(notes + walk.loops.notes())
    )
    draft = capture.whole_record(traced, facts, outputs, shadows if has_truth else [])
    capture.add(replace(draft, record=before.as_baseline_of(draft.record)))


def _on_recorded_arguments(traced: Traced, recorded: Sequence[Array]) -> tuple[Traced, list[str]]:
    """The code that makes the arguments may itself give other bits on another version or chip."""
    operands = traced.operands()
    ours = operands[len(operands) - len(traced.arrays) :]
    theirs = recorded[max(len(recorded) - len(ours), 0) :]
    if types_of(list(map(stored_form, ours))) != types_of(theirs):
        raise Refusal(
            "the model's arguments have other shapes or dtypes than those in the dump. "
            "Record it again, or hold one program to another with baseline=jax baseline.model=."
        )
    arrays, changed = list(traced.arrays), 0
    for at, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        if not identical(stored_form(mine), other):
            arrays[at], changed = _like(mine, other), changed + 1
    note = f"{changed} of its {len(ours)} arguments differ from the dump's, which were used in their place"
    return replace(traced, arrays=arrays), [note] if changed else []


def _like(value: Any, stored: Any) -> Any:
    """The inverse of `stored_form`."""
    return jax.random.wrap_key_data(stored, dtype=value.dtype) if jaxprs.is_key(value) else stored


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


class _WalkBeside(Walk):
    """After an equation that the dump has, it goes on with the dump's outputs, so no change has victims."""

    def __init__(self, capture: Capture, recorded: Recorded) -> None:
        super().__init__(capture.source, self._add, capture.programs)
        self._capture, self._recorded = capture, recorded
        self._twin: RecordedEquation | None = None
        self._ends: set[int] = set()
        self.departures: dict[int, Facts] = {}
        """By number, the equations whose results the dump lacks."""
        self.stretches: list[Record] = []
        """For equations that the dump has in another form, the value in which they end."""

    def _add(self, step: Step) -> None:
        self._capture.counted(step)
        draft, twin, self._twin = records.equation_record(step), self._twin, None
        self._capture.add(replace(draft, record=twin.as_baseline_of(draft.record)) if twin else draft)

    def _compute(self, step: Step, equation: Any, operands: list[Value]) -> list[Value]:
        reals = [one.real for one in operands]
        program = step.program = self.programs.of(equation, reals)
        # A key from another generator is still made by the same equation.
        params = {name: value for name, value in program.params.items() if name != "impl"}
        twin = self._twin = self._recorded.take(step.primitive, params, list(map(stored_form, reals)))
        if twin is None:
            values = super()._compute(step, equation, operands)
            step.faults, step.harm = [], 0.0  # A fragile formula is no change.
            return [self._followed(step, value) for value in values]
        for value, before in zip(operands, twin.inputs, strict=True):
            self._end_stretch(value, before, twin)
        step.operands = list(map(_like, reals, twin.inputs))
        step.outputs = program.run(step.operands)
        if option := changed_option(equation, step.operands, step.outputs, twin.outputs):
            fault = Fault(Cause.VALUE, Blame.NEITHER, reason="other stream", facts={"option": option})
            step.faults = [replace(fault, diagnosis=Diagnosis.PORT)]
        if types_of(list(map(stored_form, step.outputs))) != types_of(twin.outputs):
            return list(map(Value, step.outputs))
        return list(map(Value, map(_like, step.outputs, twin.outputs)))

    def _followed(self, step: Step, value: Value) -> Value:
        if self._recorded.has(stored_form(value.real)):
            return Value(value.real)
        self.departures[step.number] = records.facts_of(step)
        return replace(
            value, history=replace(value.history, departure=value.history.departure or step.number)
        )

    def _end_stretch(self, value: Value, before: Array, twin: RecordedEquation) -> None:
        number, real = value.history.departure, stored_form(value.real)
        if number and number not in self._ends and not identical(real, before):
            self._ends.add(number)
            facts = replace(self.departures[number], primitive=RETRACED)
            record = records.record(facts, "default", [], [real], [value.best])
            self.stretches.append(twin.as_baseline_of(record, [before]))
