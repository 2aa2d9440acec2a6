"""The records that a capture writes: one for each equation, and one for the whole model."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from opdiff.cases import DTYPES, WHOLE_MODEL, Array, Case
from opdiff.cases.case import shape_label
from opdiff.judge import Cause, Status
from opdiff.model import jaxprs, truths
from opdiff.model.causes.run import Found
from opdiff.model.equation import is_storable, stored_form
from opdiff.model.facts import PRINTS, Facts
from opdiff.model.formula import norm_apart
from opdiff.model.options import Options
from opdiff.model.outputs import from_float64
from opdiff.model.spill import stowed
from opdiff.model.traced import Traced
from opdiff.model.walk import Step
from opdiff.report import words
from opdiff.runners.jax_export import export_or_reason
from opdiff.store import NOWHERE, Outcome, Record
from opdiff.store.record import Equation

CATEGORY = "model"
Export = tuple[Array | None, str]
"""An artifact's bytes, or why there are none."""
_CALLBACKS = ("pure_callback", "io_callback", "buffer_callback")
Rerun = Callable[[], Sequence[Array]]


@dataclass(frozen=True)
class Draft:
    """A record whose program is not exported yet. That is slow, and only a dump or a finding needs it."""

    record: Record
    export: Callable[[], Export] | None = None
    rerun: Rerun | None = None
    """Gives the outputs of the user's own program once more. None if that may rightly give others."""
    shortcut: Callable[[], Sequence[Array] | None] = lambda: None
    """Gives the outputs of its export under `jit`, if that is faster than loading and compiling it."""
    export_options: Options = field(default_factory=dict)
    """The worker's own values of the options that the model has changed."""

    def exported(self) -> Record:
        if self.export is None:
            return self.record
        equation = self.record.equation
        assert equation is not None
        program, reason = self.export()
        facts = replace(Facts.from_json(equation.facts), unexported=reason)
        if program is None and facts.primitive == WHOLE_MODEL and equation.references:
            note = f"as captured, its outputs are {from_float64(equation.live, equation.references, facts)}"
            facts = replace(facts, note="; ".join(filter(None, [facts.note, note])))
        return replace(self.record, equation=replace(equation, facts=facts.as_json(), program=program))


def calls_back(equations: Iterable[Any]) -> bool:
    """At any depth, as in the solver of a `custom_linear_solve` or the body of a `shard_map`."""
    return any(
        one.primitive.name in _CALLBACKS
        or any(calls_back(body.eqns) for body in jaxprs_in_params(one.params))
        for one in equations
    )


def facts_of(step: Step) -> Facts:
    return Facts(step.primitive, step.number, is_dead=step.is_dead).at(step.place)


def found_record(found: Found, module: str) -> Draft:
    maker, faults = found.maker, [words.cell(found.fault)] if found.fault else []
    facts = Facts(maker.primitive, maker.number, faults=faults, note=found.note, share=found.share).at(
        maker.place
    )
    facts = replace(facts, module=module, is_equation=False, unchecked=found.is_unchecked)
    result = [jax.ShapeDtypeStruct(maker.shape, DTYPES[maker.dtype].numpy)]
    case = replace(
        case_of(maker.primitive, found.variant, maker.number, result, result), transform=found.transform
    )
    return Draft(replace(record(facts, found.variant, [], [], []), case=case))


def equation_record(step: Step, facts: Facts | None = None) -> Draft:
    facts = replace(
        facts or facts_of(step), faults=[words.cell(fault) for fault in step.faults], harm=step.harm
    )
    if step.values and jaxprs.is_inexact(step.values[0].real):
        # JSON has no infinity.
        facts = replace(facts, run_error=float(np.fmin(step.values[0].error, np.finfo(np.float64).max)))
    if any(fault.cause is Cause.ACCURACY for fault in step.faults) and step.values[0].history.narrowest:
        facts = replace(facts, harm_dtype=step.values[0].history.narrowest.name)
    if (program := step.program) is None:
        return Draft(record(facts, "default", [], [], [], "it has an effect or works on what is no array"))
    references = []
    if program.expectation(step.operands) is None and truths.has_unique_result(step.primitive):
        references = list(map(stowed, program.references(step.operands)))
    body_errors = list(map(norm_apart, map(stored_form, step.inside), references))
    facts = replace(facts, params=program.params, x64=program.x64, body_errors=body_errors)
    inputs, outputs = (list(map(stored_form, arrays)) for arrays in (step.operands, step.outputs))
    is_pure = not (program.equation.effects or calls_back([program.equation]))
    return Draft(
        record(facts, program.name, inputs, outputs, references),
        lambda: program.exported,
        (lambda: list(map(stored_form, program.run(step.operands)))) if is_pure else None,
        lambda: outputs if program.is_its_export else None,
    )


def storable(traced: Traced, items: Sequence[Any]) -> list[Any]:
    """`items` has one for each of the program's outputs."""
    names = jaxprs.opened(traced.jaxpr)[0].outvars
    return [one for one, name in zip(items, names, strict=True) if is_storable(name.aval)]


def storable_outputs(traced: Traced, values: Sequence[Any]) -> list[Array]:
    return list(map(stored_form, storable(traced, values)))


def whole_export(traced: Traced) -> Export:
    """Constants become operands, so that the program does not hold the weights again."""
    jaxpr, operands = _without_prints(jaxprs.opened(traced.jaxpr)[0]), traced.operands()
    generators = [jax.random.key_impl(one) if jaxprs.is_key(one) else None for one in operands]
    count = len(jaxpr.constvars)

    def whole(*arrays: Any) -> list[Any]:
        given = [
            jax.random.wrap_key_data(one, impl=impl) if impl else one
            for one, impl in zip(arrays, generators, strict=True)
        ]
        outputs = zip(jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:]), jaxpr.outvars, strict=True)
        kept = [one for one, name in outputs if is_storable(name.aval)]
        return [jax.random.key_data(one) if jaxprs.is_key(one) else one for one in kept]

    return export_or_reason(whole, list(map(stored_form, operands)))


def _without_prints(program: Any) -> Any:
    """A program that prints cannot be exported. This also takes any parameter of an equation."""
    if type(program) is tuple:
        return tuple(map(_without_prints, program))
    if not (isinstance(program, Jaxpr | ClosedJaxpr) and program.effects):
        return program
    jaxpr, constants = jaxprs.opened(program)
    if isinstance(program, ClosedJaxpr) and ClosedJaxpr is not Jaxpr:
        return ClosedJaxpr(_without_prints(jaxpr), constants)

    def others(effects: Any) -> Any:
        return type(effects)(one for one in effects if not type(one).__name__.endswith("DebugEffect"))

    equations = [
        one.replace(
            params={key: _without_prints(value) for key, value in one.params.items()},
            effects=others(one.effects),
        )
        for one in jaxpr.eqns
        if one.primitive.name not in PRINTS
    ]
    return jaxpr.replace(eqns=equations, effects=others(jaxpr.effects))


def record(
    facts: Facts,
    variant: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    references: Sequence[Array],
    unexported: str = "it is not needed",
) -> Record:
    facts = replace(facts, outputs=[one.dtype.name for one in outputs], unexported=unexported)
    equation = Equation(facts.as_json(), None, as_draws(references), as_draws(outputs))
    case = case_of(facts.primitive, variant, facts.number, outputs, inputs)
    return Record(case, CATEGORY, "{}", 1, NOWHERE, as_draws(inputs), Outcome(Status.RECORDED), equation)


def case_of(primitive: str, variant: str, number: int, outputs: Sequence[Any], inputs: Sequence[Any]) -> Case:
    """Of arrays, or of anything else with a shape and a dtype."""
    shown = outputs if primitive == WHOLE_MODEL else inputs
    dtypes = [DTYPES[one.dtype.name] for one in (*outputs, *inputs) if one.dtype.name in DTYPES]
    dtype = next((one.name for one in dtypes if one.is_inexact), dtypes[0].name if dtypes else "bool")
    name = re.sub(r"^[^a-z]+|[^a-z0-9_]", "_", primitive.lower()).lstrip("_") or "primitive"
    return Case(name, variant, dtype, shape_label(one.shape for one in shown[:4]), f"eq{number:05}")


def as_draws(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """With the first axis that every stored array has."""
    return tuple(np.asarray(one)[None] for one in arrays)
