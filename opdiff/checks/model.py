"""All checks of one graph, in their order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opdiff.checks.choices import changed_choices
from opdiff.checks.derivatives import derivative_results
from opdiff.checks.inputs import bad_inputs, input_result
from opdiff.checks.lines import Lines, Weighed
from opdiff.checks.modules import Modules
from opdiff.checks.nudges import lost_float64_digits, rounded_tables
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.checks.unwritten import unwritten_memory
from opdiff.checks.widening import Remedies
from opdiff.graph import Graph, Loop, Role, Step, is_float
from opdiff.graph.program import TAKEN_OUT


def unwatched_parts(run: Run) -> Iterator[CheckResult]:
    """What the run could not hold to float64, or only in part."""
    for at, (body, watch) in enumerate(run.first.loops.items(), 1):
        assert watch.loop is not None and isinstance(watch.loop.op, Loop)
        if body is watch.loop.op.bodies[0] and watch.opened < watch.rounds:
            run.notes.append(
                f"the loop at {watch.loop.place.line} was compared with float64 "
                f"in each of its {watch.rounds} rounds, and judged op by op in {watch.opened}"
            )
        if watch.lacks_float64:
            maker = replace(WHOLE, op="loop", place=watch.loop.place)
            yield CheckResult.not_checked(f"loop{at}", maker, "its later rounds could not run in float64")


def untraced_parts(run: Run) -> Iterator[CheckResult]:
    """What an eager program computes outside of its framework, from floats or into arrays."""
    graph = run.graph
    taken = [one.maker for at, one in run.floats().items() if graph.outputs[at].name.startswith(TAKEN_OUT)]
    made = []
    if graph.program and graph.program.is_eager:
        run.notes.append("it runs eagerly, and only the branches that it took were checked")
        constants = (one for one in graph.nodes if one.role is Role.ARGUMENT and one.is_live and not one.name)
        made = [one.op.real(())[0] for one in constants]
    if makers := [*taken, *(run.first.first_uses.get(id(one)) for one in made if is_float(one))]:
        why = "it takes floats out of its framework, or uses an array from outside. That part is not followed"
        yield CheckResult.not_checked("untraced", makers[0] or WHOLE, why)


CHECKS: tuple[Callable[[Run], Iterable[CheckResult]], ...] = (
    changed_choices,
    rounded_tables,
    lost_float64_digits,
    unwritten_memory,
    unwatched_parts,
    untraced_parts,
)
"""Each gets the first run of a model's graph, and may run it again."""


def examine(
    graph: Graph,
    keep: Callable[[Weighed], None] = lambda _: None,
    checks_derivative: bool = False,
    observe: Callable[[Step], object] = lambda _: None,
) -> tuple[Run, list[CheckResult]]:
    """`observe` gets each step as it runs, and `keep` once it is known whether the step has a fault."""
    bad, lines, modules = bad_inputs(graph), Lines(), Modules(graph)

    def take(step: Step) -> None:
        observe(step)
        modules.add(step)
        if not lines.holds(step):
            keep(Weighed(replace(step, place=modules.placed(step.number, step.place))))

    run = Run.of(graph, take, [at for at, *_ in bad])
    held, remedies = lines.weigh(run), Remedies(run)
    # The reruns are few, so the largest share gets them first.
    for step, share, symptoms in sorted(held, key=lambda one: -(one.share or 0)):
        step.faults = [remedies.added(one, step.maker(), share, symptoms) for one in step.faults]
    for weighed in held:
        step = weighed.step
        keep(weighed._replace(step=replace(step, place=modules.placed(step.number, step.place))))
    results = [*(input_result(run, *one) for one in bad), *(one for check in CHECKS for one in check(run))]
    results = [
        replace(one, fault=one.fault and remedies.added(one.fault, one.maker, one.share, one.symptoms))
        for one in (*results, *lines.results(run))
    ]
    results += derivative_results(run) if checks_derivative else []
    makers = (replace(one.maker, place=modules.placed(one.maker.number, one.maker.place)) for one in results)
    return run, [replace(one, maker=maker) for one, maker in zip(results, makers, strict=True)]
