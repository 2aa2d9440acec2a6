"""The records that a capture writes: one for each step, for each result of a check, and for the whole."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from opdiff.cases import DTYPES, WHOLE_MODEL, Array, Case, dtype_of, widen
from opdiff.cases.case import shape_label
from opdiff.checks.formula import is_origin
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.kernel.outputs import from_float64
from opdiff.checks.result import CheckResult
from opdiff.engine.models.encoding import facts_as_json
from opdiff.engine.models.options import Options
from opdiff.graph import Step, Value, is_float
from opdiff.graph.op import Export
from opdiff.graph.spill import stowed
from opdiff.judge import Cause, Status
from opdiff.judge.apart import norm_apart
from opdiff.store import NOWHERE, Outcome, Record
from opdiff.store.record import Equation

CATEGORY = "model"
Rerun = Callable[[], Sequence[Array]]


@dataclass(frozen=True)
class Draft:
    """A record whose program is not exported yet. That is slow, and only a dump or a finding needs it."""

    record: Record
    facts: Facts
    export: Callable[[], Export] | None = None
    rerun: Rerun | None = None
    """Gives the outputs of the user's own program once more. None if that may rightly give others."""
    shortcut: Callable[[], Sequence[Array] | None] = lambda: None
    """Gives the outputs of its export under `jit`, if that is faster than loading and compiling it."""
    export_options: Options = field(default_factory=dict)
    """The worker's own values of the options that the model has changed."""

    @classmethod
    def of(
        cls,
        facts: Facts,
        variant: str = "default",
        inputs: Sequence[Array] = (),
        outputs: Sequence[Array] = (),
        references: Sequence[Array] = (),
    ) -> "Draft":
        unexported = facts.unexported or "it is not needed"
        facts = replace(facts, outputs=[one.dtype.name for one in outputs], unexported=unexported)
        equation = Equation(facts_as_json(facts), None, as_draws(references), as_draws(outputs))
        case = case_of(facts.primitive, variant, facts.number, outputs, inputs)
        return cls(
            Record(case, CATEGORY, "{}", 1, NOWHERE, as_draws(inputs), Outcome(Status.RECORDED), equation),
            facts,
        )

    def run_by(self, runner: str) -> "Draft":
        facts, equation = replace(self.facts, runner=runner), self.record.equation
        assert equation is not None
        record = replace(self.record, equation=replace(equation, facts=facts_as_json(facts)))
        return replace(self, record=record, facts=facts)

    def exported(self) -> "Draft":
        if self.export is None:
            return self
        equation = self.record.equation
        assert equation is not None
        program, reason = self.export()
        facts = replace(self.facts, unexported=reason)
        if program is None and facts.primitive == WHOLE_MODEL and equation.references:
            note = f"as captured, its outputs are {from_float64(equation.live, equation.references, facts)}"
            facts = replace(facts, note="; ".join(filter(None, [facts.note, note])))
        equation = replace(equation, facts=facts_as_json(facts), program=program)
        return replace(self, record=replace(self.record, equation=equation), facts=facts, export=None)


def facts_of(step: Step) -> Facts:
    return Facts(step.op.name, step.number, is_dead=not step.is_live).at(step.place)


def result_record(result: CheckResult) -> Draft:
    maker, faults = result.maker, [result.fault] if result.fault else []
    facts = Facts(maker.op, maker.number, faults=faults, note=result.note, share=result.share).at(maker.place)
    draft = Draft.of(replace(facts, is_equation=False, unchecked=result.is_unchecked))
    shown = [jax.ShapeDtypeStruct(maker.shape, DTYPES[maker.dtype].numpy)]
    case = replace(case_of(maker.op, result.variant, maker.number, shown, shown), transform=result.transform)
    return replace(draft, record=replace(draft.record, case=case))


def step_record(step: Step, variant: str, share: float | None = None) -> Draft:
    harm = max((1.0 if is_origin(step) else one.error or 0.0 for one in step.faults), default=0.0)
    op, facts = step.op, replace(facts_of(step), faults=step.faults, harm=harm, share=share)
    if not (op.is_on_arrays and step.results):
        return Draft.of(replace(facts, unexported="it has an effect or works on what is no array"))
    first, inputs, outputs = step.results[0], step.reals, step.outputs
    if is_float(first.real):  # JSON has no infinity.
        facts = replace(facts, run_error=float(np.fmin(first.error, np.finfo(np.float64).max)))
    if any(fault.cause is Cause.ACCURACY for fault in step.faults) and first.history.narrowest:
        facts = replace(facts, harm_dtype=first.history.narrowest.name)
    references = []
    if op.expectation() is None:
        references = list(map(stowed, op.references(inputs)))
    references = list(map(_where_written, references, outputs, step.inside)) or references
    body_errors = [
        norm_apart(one.real, reference) for one, reference in zip(step.inside, references, strict=False)
    ]
    body_errors = body_errors or op.fair_errors(inputs, outputs, references)
    x64 = any(dtype_of(one).real.bits == 64 for one in (*inputs, *outputs))
    facts = replace(facts, params=dict(op.catalogue_params), x64=x64, body_errors=body_errors)
    return replace(
        Draft.of(facts, variant, inputs, outputs, references),
        export=lambda: op.exported,
        rerun=(lambda: op.real(inputs)) if op.is_repeatable else None,
        shortcut=lambda: outputs if op.is_its_export else None,
    )


def _where_written(reference: Array, output: Array, inside: Value) -> Array:
    """Where the body gives NaN, its lines answer for that. Memory that it never wrote may hold anything."""
    return np.where(np.isnan(inside.real), widen(output), reference) if is_float(output) else reference


def case_of(primitive: str, variant: str, number: int, outputs: Sequence[Any], inputs: Sequence[Any]) -> Case:
    """The case for these arrays, or for anything else with a shape and a dtype."""
    shown = outputs if primitive == WHOLE_MODEL else inputs
    dtypes = [DTYPES[one.dtype.name] for one in (*outputs, *inputs) if one.dtype.name in DTYPES]
    dtype = next((one.name for one in dtypes if one.is_inexact), dtypes[0].name if dtypes else "bool")
    name = re.sub(r"^[^a-z]+|[^a-z0-9_]", "_", primitive.lower()).lstrip("_") or "primitive"
    return Case(name, variant, dtype, shape_label(one.shape for one in shown[:4]), f"eq{number:05}")


def as_draws(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """The arrays with the first axis that every stored array has."""
    return tuple(np.asarray(one)[None] for one in arrays)
