"""The first capture of a model, which also has the checks find what only the whole run shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opdiff.cases import WHOLE_MODEL
from opdiff.checks.fusion import fusion_of
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.leaks import leaks
from opdiff.checks.lines import Weighed
from opdiff.checks.model import examine
from opdiff.checks.result import Symptom
from opdiff.engine.models.capture import Capture
from opdiff.engine.models.encoding import RESTART
from opdiff.engine.models.records import Draft, result_record
from opdiff.engine.models.scripts import Showing
from opdiff.graph import Graph
from opdiff.graph.axes import Axes
from opdiff.settings import FailOn, Settings


@dataclass(frozen=True)
class Asked:
    """The checks that a model only gets on request."""

    derivative: bool = False
    axes: tuple[Axes, ...] = ()
    bits: bool = False

    @classmethod
    def of(cls, settings: Settings) -> "Asked":
        given = {"batch_axes": settings.batch_axes, "causal_axes": settings.causal_axes}
        axes = tuple(Axes(key, one) for key, one in given.items() if one is not None)
        return cls(settings.checks_derivative, axes, settings.fail_on is FailOn.BITS)


def capture_examined(capture: Capture, asked: Asked) -> list[Showing]:
    """Add all of the model's records, and return how a script can show each of their faults."""
    graph, showings = capture.graph, list[Showing]()
    for axes in asked.axes:
        axes.length(capture.program.arguments)  # A mistyped axis is refused before the long part.

    def add(
        draft: Draft, symptoms: Sequence[Symptom] = (), part: tuple[Graph, Symptom] | None = None
    ) -> None:
        capture.add(draft)
        faults, line = draft.facts.faults, draft.facts.source
        showings.extend(Showing(draft.record.case.id, one, line, symptoms, part) for one in faults[:1])

    def keep(weighed: Weighed) -> None:
        if weighed.step.op.runs_kernel:
            add(capture.draft_of(weighed.step, weighed.share), weighed.symptoms)

    with capture.program.source.blamed("cannot be run"):
        run, results = examine(graph, keep, asked.derivative, observe=capture.variant_of)
        plain = capture.plain_outputs()
        for axes in asked.axes:
            results += (found := list(leaks(capture.program, axes, capture.limits, asked.bits)))
            run.notes.extend(one.note for one in found if one.note and not one.is_unchecked)
    for result in results:
        add(result_record(result), result.symptoms)
    restarts = sorted(run.first.restarts)
    notes = [*capture.program.notes, *run.notes, *(f"{RESTART} {name}" for name in restarts)]
    facts = Facts(WHOLE_MODEL, 0, note="; ".join(notes), restarts=restarts)
    if fusion := fusion_of(run, plain, capture.tolerance):
        facts = replace(
            facts.at(fusion.place), faults=[fusion.fault], share=fusion.share, harm_dtype=fusion.dtype
        )
    outputs = [one.real for one in run.outputs] if capture.is_op_by_op else plain
    whole = capture.whole_record(facts, outputs, [one.best for one in (run.in_float64 or run).outputs])
    add(whole, [fusion.symptom] if fusion else (), fusion.part if fusion else None)
    return showings
