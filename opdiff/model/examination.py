"""The first capture of a model, which also finds what only the whole run shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from opdiff.cases import WHOLE_MODEL, Array, dtype_of
from opdiff.judge import Blame, Cause, Fault
from opdiff.model import records, truths
from opdiff.model.capture import Capture
from opdiff.model.causes import checks
from opdiff.model.causes.derivatives import derivative_cases
from opdiff.model.causes.fusion import fusion_of
from opdiff.model.causes.growth import FarOutputs, far_outputs
from opdiff.model.causes.inputs import BadInputs
from opdiff.model.causes.libraries import is_library_s_fault
from opdiff.model.causes.run import Found, Run
from opdiff.model.causes.shares import Effect, effect_of
from opdiff.model.causes.updates import lost_updates
from opdiff.model.facts import RESTART, Facts
from opdiff.model.formula import norm_apart
from opdiff.model.modules import Modules
from opdiff.model.place import Place
from opdiff.model.traced import Traced
from opdiff.model.value import FROM_INPUT, History, Maker, Value
from opdiff.model.walk import SUMS, Step, Walk, output_in_float64
from opdiff.report import words
from opdiff.store import Record

_MOST_LINES = 8
"""Each line's share costs a walk."""
_MOST_SUSPECTS = 64
_SUSPECT, _SUSPECT_SUM = 4, 64
"""In roundings: a kernel whose own error is larger may get a finding, and so needs a share."""
_LONG_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum")


@dataclass(frozen=True)
class Showing:
    """How a script can show the fault of one case."""

    case_id: str
    fault: Fault
    line: str
    checks: Sequence[Sequence[str]]
    """Alternatives, the best first, which follow the loading of the model."""
    operands: Sequence[Array] = ()
    alone: Sequence[str] = ()
    """With the operands, a script that needs no model."""


class Examination:
    def __init__(self, capture: Capture, traced: Traced, checks_derivative: bool = False) -> None:
        self._capture, self._traced, self._checks_derivative = capture, traced, checks_derivative
        self._operands = capture.operands(traced)
        self._modules = Modules(
            {id(one.real): name for one, name in zip(self._operands, traced.names, strict=True)}
        )
        self._held: list[Step] = []
        """Their records wait for the outputs, which show what they did."""
        self._suspects: dict[tuple[str, str], float] = {}
        self._first_uses: dict[int, Maker] = {}
        self._unused = {id(one.real): at for at, one in enumerate(self._operands)}
        self._notes: list[str] = []
        self.showings: list[Showing] = []

    def run(self) -> None:
        capture, traced = self._capture, self._traced
        with capture.source.blamed("cannot be run"):
            bad = list(BadInputs(traced).faults())
        for at, *_ in bad:
            self._operands[at] = Value(self._operands[at].real, None, History(origin=FROM_INPUT))
        walk = Walk(capture.source, self._keep)
        run = Run(
            capture.source,
            traced,
            self._operands,
            capture.walked(walk, traced, self._operands),
            walk.programs,
        )
        self._notes += [*walk.loops.notes(), *(f"{RESTART} {name}" for name in sorted(walk.unshadowed))]
        for found in (*(self._of_input(run, *one) for one in bad), *self._of_lines(run, walk)):
            self._add(found)
        for found in derivative_cases(run) if self._checks_derivative else ():
            self._add(found)
        self._add_whole(run)

    def _keep(self, step: Step) -> None:
        self._capture.counted(step)
        self._modules.add(step.number, step.place, step.operands)
        if step.is_dead:
            step.faults.clear()
        for one in () if step.is_dead else step.operands:
            if id(one) in self._unused:
                self._first_uses[self._unused.pop(id(one))] = step.maker(one)
        if step.faults or self._is_suspect(step):
            self._held.append(step)
        else:
            self._capture.add(self._record(step))

    def _record(self, step: Step, share: float | None = None) -> Record:
        facts = replace(
            records.facts_of(step), module=self._modules.path_of(step.number, step.place), share=share
        )
        return records.equation_record(step, self._capture.is_for_dump, facts)

    def _is_suspect(self, step: Step) -> bool:
        """Whether its kernel is far enough off that the judge, who comes later, may fault it."""
        is_plain = step.primitive in (*truths.MOVES, *SUMS, "mul") or not truths.has_unique_result(
            step.primitive
        )
        key, roundings = (
            (step.place.line, step.primitive),
            _SUSPECT_SUM if step.primitive in _LONG_SUMS else _SUSPECT,
        )
        if (
            is_plain
            or step.is_dead
            or not step.program
            or key in self._suspects
            or len(self._suspects) >= _MOST_SUSPECTS
        ):
            return False
        value = step.values[0]
        if value.shadow is None or norm_apart(value.real, value.shadow) <= (
            limit := roundings * dtype_of(value.real).roundoff
        ):
            return False
        exact = output_in_float64(step.program, step.operands, 0)
        if exact is not None and (error := norm_apart(value.real, exact)) > limit:
            self._suspects[key] = error
        return key in self._suspects

    def _of_input(self, run: Run, at: int, fault: Fault, share: float) -> Found:
        real = self._operands[at].real
        first = self._first_uses.get(at, Maker("", 0, Place(), real.dtype.name, real.shape))
        output = next((at for at, one in run.floats().items() if one.history.origin == FROM_INPUT), None)
        shown = [] if output is None else checks.of_output(run, run.worst(output))
        return Found(
            f"argument{at}",
            replace(first, primitive="argument", place=replace(first.place, function="")),
            fault,
            share,
            shown,
        )

    def _of_lines(self, run: Run, walk: Walk) -> list[Found]:
        """Adds the records that were held, and gives the lines that are at fault in no single equation."""
        named = self._add_held(run, walk)
        lost = [one for one in lost_updates(run) if one.maker.place.line not in named]
        far = FarOutputs(run, walk.sums, [*named, *(one.maker.place.line for one in lost)])
        for at in far.unexplained[:1]:
            name, error = self._traced.output_names[at], run.outputs[at].error
            self._notes.append(
                f"{name} is {error:.2g} from float64, and no line was found that answers for it"
            )
        for found in far.found:
            assert found.fault is not None
            if found.maker.swallowed is None and is_library_s_fault(run, found.maker, False):
                found.fault = replace(found.fault, blame=Blame.SUBJECT)
        return [*lost, *far.found]

    def _add_held(self, run: Run, walk: Walk) -> set[str]:
        """Gives the lines that explain an error."""
        harmful = {*walk.harmful_origins, *(one.history.origin for one in run.outputs)}
        effect = cache(partial(effect_of, run))
        masked = [one for one in self._held if _is_origin(one) and one.number not in harmful]
        for step in masked:
            step.faults.clear()
        self._notes += [
            f"{one.primitive} at {one.place.line} makes a NaN or infinity that reaches no output"
            for one in masked[:1]
        ]
        if run.right_together() and not far_outputs(run, walk.sums):
            for step in filter(_only_weighs_anew, self._held):
                step.faults.clear()
        faulty = list(dict.fromkeys(one.place.line for one in self._held if one.faults))[:_MOST_LINES]
        suspects = sorted(self._suspects, key=lambda key: -self._suspects[key])[:_MOST_LINES]
        named, blames = set(), {}
        for step in self._held:
            line, its = step.place.line, None
            if step.faults and line in faulty:
                its = effect(line)
                if not (its.changes_outputs or _is_origin(step)):
                    step.faults.clear()
            elif (line, step.primitive) in suspects:
                its = effect(line, True)
            if step.faults and (line, step.place.function) not in blames:
                is_theirs = its and is_library_s_fault(run, step.maker(step.outputs[0]), _is_origin(step))
                blames[line, step.place.function] = Blame.SUBJECT if is_theirs else Blame.NEITHER
            step.faults = [replace(one, blame=blames[line, step.place.function]) for one in step.faults]
            step.harm = 1.0 if _is_origin(step) else step.harm
            self._capture.add(record := self._record(step, its.share if its else None))
            self.showings += [
                Showing(record.case.id, one, line, _checks(run, step, its)) for one in step.faults[:1]
            ]
            if step.faults or (its and its.share > 0.5):
                named.add(line)
        self._held.clear()
        return named

    def _add(self, found: Found) -> None:
        self._capture.add(
            record := records.found_record(
                found, self._modules.path_of(found.maker.number, found.maker.place)
            )
        )
        if found.fault:
            self.showings.append(Showing(record.case.id, found.fault, found.maker.place.line, found.checks))

    def _add_whole(self, run: Run) -> None:
        capture, traced = self._capture, self._traced
        steps, shadows = (
            records.storable_outputs(traced, [getattr(one, name) for one in run.outputs])
            for name in ("real", "best")
        )
        fused = capture.jitted(traced)
        facts = Facts(WHOLE_MODEL, capture.count + 1, note="; ".join(self._notes))
        fusion = fusion_of(run, fused, capture.tolerance) if len(fused) == len(run.outputs) else None
        if fusion:
            facts = replace(facts.at(fusion.place), faults=[words.cell(fusion.fault)], share=fusion.share)
            facts = replace(facts, remedy=fusion.remedy, harm_dtype=fusion.dtype)
        capture.add(
            record := capture.whole_record(traced, facts, steps if capture.is_eager else fused, shadows)
        )
        if fusion:
            shown = fusion.fault, fusion.place.line, fusion.checks, fusion.operands, fusion.lines
            self.showings.append(Showing(record.case.id, *shown))


def _only_weighs_anew(step: Step) -> bool:
    """No element's relative error grew in it. Small elements that were off already came to count more."""
    if step.primitive == "add":
        return not _is_origin(step) and all(np.all(one >= 0) for one in step.operands)
    return not _is_origin(step) and step.primitive in ("mul", "div", "sqrt", "rsqrt", "integer_pow", "pow")


def _is_origin(step: Step) -> bool:
    return any(fault.cause in (Cause.NAN, Cause.INF) for fault in step.faults)


def _checks(run: Run, step: Step, effect: Effect | None) -> list[list[str]]:
    """An output that shows it, or else JAX's own check for NaN."""
    errors = {at: norm_apart(one.real, one.best) for at, one in run.floats().items()}
    worst = run.worst(max(errors, key=errors.__getitem__)) if any(errors.values()) else None
    element = effect.element if effect and effect.element else worst
    shown = checks.of_output(run, element) if element else []
    if not _is_origin(step):
        return shown
    return [*shown, checks.FLOATING_POINT_ERROR] if effect and effect.share else [checks.FLOATING_POINT_ERROR]
