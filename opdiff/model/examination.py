"""The first capture of a model, which also finds what only the whole run shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opdiff.cases import WHOLE_MODEL, Array
from opdiff.judge import Fault
from opdiff.model import records
from opdiff.model.capture import Capture
from opdiff.model.causes import checks
from opdiff.model.causes.derivatives import derivative_cases
from opdiff.model.causes.fusion import fusion_of
from opdiff.model.causes.inputs import BadInputs
from opdiff.model.causes.lines import Lines, suspect_error
from opdiff.model.causes.run import WHOLE, Found, Run
from opdiff.model.facts import RESTART, Facts
from opdiff.model.modules import Modules
from opdiff.model.place import Place
from opdiff.model.traced import Traced
from opdiff.model.value import FROM_INPUT, History, Maker, Value
from opdiff.model.walk import Step, Walk
from opdiff.report import words

_MOST_SUSPECTS = 64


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
        self._suspects: dict[tuple[str, str], tuple[int, float]] = {}
        """By line and primitive: the number and the error of the first kernel that is far off."""
        self._first_uses: dict[int, Maker] = {}
        self._unused = {id(one.real): at for at, one in enumerate(self._operands)}
        self._notes: list[str] = []
        self.showings: list[Showing] = []

    def run(self) -> None:
        capture, traced = self._capture, self._traced
        capture.compile_ahead(traced)
        with capture.source.blamed("cannot be run"):
            bad = list(BadInputs(capture.source, traced).faults())
        for at, *_ in bad:
            self._operands[at] = Value(self._operands[at].real, None, History(origin=FROM_INPUT))
        walk = Walk(capture.source, self._keep, capture.programs)
        run = Run(
            capture.source,
            traced,
            self._operands,
            capture.walked(walk, traced, self._operands),
            walk.programs,
        )
        self._notes += [*walk.loops.notes(), *(f"{RESTART} {name}" for name in sorted(walk.unshadowed))]
        lines = Lines(run, walk, self._held, dict(self._suspects.values()))
        self._notes += lines.notes
        self._add_held(lines)
        for found in (*(self._of_input(run, *one) for one in bad), *lines.found, *_loops_not_checked(walk)):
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

    def _record(self, step: Step, share: float | None = None) -> records.Draft:
        facts = replace(
            records.facts_of(step), module=self._modules.path_of(step.number, step.place), share=share
        )
        return records.equation_record(step, facts)

    def _is_suspect(self, step: Step) -> bool:
        key = step.place.line, step.primitive
        if (
            key in self._suspects
            or len(self._suspects) >= _MOST_SUSPECTS
            or not (error := suspect_error(step))
        ):
            return False
        self._suspects[key] = step.number, error
        return True

    def _of_input(self, run: Run, at: int, fault: Fault, share: float) -> Found:
        real = self._operands[at].real
        first = self._first_uses.get(at, Maker("", 0, Place(), real.dtype.name, real.shape))
        output = next((at for at, one in run.floats().items() if one.history.origin == FROM_INPUT), None)
        shown = [checks.FLOATING_POINT_ERROR] if output is None else checks.of_output(run, run.worst(output))
        return Found(
            f"argument{at}",
            replace(first, primitive="argument", place=replace(first.place, function="")),
            fault,
            share,
            shown,
        )

    def _add_held(self, lines: Lines) -> None:
        for step in self._held:
            effect = lines.effects.get(step.number)
            self._capture.add(draft := self._record(step, effect.share if effect else None))
            for fault in step.faults[:1]:
                self.showings.append(
                    Showing(draft.record.case.id, fault, step.place.line, lines.checks(step))
                )
        self._held.clear()

    def _add(self, found: Found) -> None:
        self._capture.add(
            draft := records.found_record(found, self._modules.path_of(found.maker.number, found.maker.place))
        )
        if found.fault:
            self.showings.append(
                Showing(draft.record.case.id, found.fault, found.maker.place.line, found.checks)
            )

    def _add_whole(self, run: Run) -> None:
        capture, traced = self._capture, self._traced
        steps, shadows = (
            records.storable_outputs(traced, [getattr(one, name) for one in run.outputs])
            for name in ("real", "best")
        )
        fused = capture.jitted(traced)
        facts = Facts(WHOLE_MODEL, capture.count + 1, note="; ".join(self._notes))
        fusion = fusion_of(run, fused, capture.tolerance) if len(fused) == len(run.outputs) else None
        if len(fused) != len(run.outputs):
            why = "the jitted model was not held to its op-by-op run, since an output is no array"
            self._add(Found.not_checked("fusion", WHOLE, why))
        if fusion:
            facts = replace(facts.at(fusion.place), faults=[words.cell(fusion.fault)], share=fusion.share)
            facts = replace(facts, remedy=fusion.remedy, harm_dtype=fusion.dtype)
        capture.add(
            draft := capture.whole_record(traced, facts, steps if capture.is_eager else fused, shadows)
        )
        if fusion:
            shown = fusion.fault, fusion.place.line, fusion.checks, fusion.operands, fusion.lines
            self.showings.append(Showing(draft.record.case.id, *shown))


def _loops_not_checked(walk: Walk) -> list[Found]:
    return [
        Found.not_checked(
            f"loop{at}",
            replace(WHOLE, primitive="loop", place=place),
            f"its later rounds could not run in float64: {error}",
        )
        for at, (place, error) in enumerate(walk.loops.without_float64.values(), 1)
    ]
