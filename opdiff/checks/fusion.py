"""The fewest ops that are worse when compiled together than one by one, and a remedy for that."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.cases.memory import largest
from opdiff.checks.kernel.outputs import outputs_apart
from opdiff.checks.nudges import ResultsNudged
from opdiff.checks.result import WHOLE, Symptom, Where
from opdiff.checks.run import Run
from opdiff.checks.shares import share_removed
from opdiff.graph import Given, Graph, Maker, Node, Output, Place, ShadowRun, Step, Value, is_float
from opdiff.judge import Diagnosis, Fault
from opdiff.judge.apart import all_identical, error_of, gaps, norm_apart, value_at
from opdiff.settings import Tolerance

_FACTOR = 4
"""A fused result is worse if it is this many times as far from float64."""


def is_worse(fused: Array, value: Value) -> bool:
    """Whether the fused result is further from float64 than the op-by-op one.

    That one may be right by luck, so the largest error among its ancestors is the yardstick.
    """
    if not is_float(value.real):  # Values that are within rounding of each other may change places.
        return error_of(fused, value.real) > max(_FACTOR**2 * value.history.error, _FACTOR * value.error)
    if (np.isfinite(value.real) & ~np.isfinite(fused)).any():
        return True
    usual = max(
        norm_apart(value.real, value.best), min(value.history.error, 1), dtype_of(value.real).roundoff
    )
    return norm_apart(fused, value.best) > _FACTOR * usual


@dataclass(frozen=True)
class Fusion:
    fault: Fault
    share: float
    symptom: Symptom
    place: Place = WHOLE.place
    dtype: str = ""
    part: tuple[Graph, Symptom] | None = None
    """The fewest ops that show it, and how they do."""


def fusion_of(run: Run, fused: Sequence[Array], tolerance: Tolerance) -> Fusion | None:
    """`fused` has the outputs of a plain call."""
    if (program := run.graph.program) is None or program.is_eager:
        return None
    run = run.in_float64 or run
    reals, shadows = [one.real for one in run.outputs], [one.best for one in run.outputs]
    excused, names = run.right_together(fused), list(map(run.output_name, range(len(fused))))
    worse = [
        new if at not in excused and is_worse(new, run.outputs[at]) else reals[at]
        for at, new in enumerate(fused)
    ]
    if not (fault := outputs_apart(worse, reals, shadows, tolerance, "fused", names)):
        return None
    at = fault.facts["at"]
    # In float64 the shadow is only another rounding, which may be no nearer the truth than the fused one.
    if (
        dtype_of(reals[at]).real.bits == 64
        and is_float(reals[at])
        and not is_worse(fused[at], run.again(ResultsNudged())[at])
    ):
        return None
    # A program that gives other numbers each time has a finding for that.
    if not program.is_compiled and not all_identical(fused, program.outputs()):
        return None
    steps = Steps(run)
    errors = norm_apart(fused[at], shadows[at]), norm_apart(reals[at], shadows[at])
    fewest = steps.fewest() if program.is_compiled else None
    facts = {**fault.facts, "remedy": next(_remedies(run, steps, fewest, at), "")}
    fault = replace(fault, facts=facts, diagnosis=Diagnosis.FUSION)
    fusion = Fusion(
        fault, share_removed(*errors) if fault.error else 1.0, _symptom(at, fused[at], run.outputs[at])
    )
    return _with_steps(fusion, steps, *fewest) if fewest else fusion


def _symptom(output: int, fused: Array, value: Value) -> Symptom:
    right = np.where(np.isfinite(value.best), value.best, widen(value.real))
    gap, place = largest(gaps, fused, right)
    truth = value_at(right, place)
    slack = (
        gap / 2 if np.isfinite(gap) else _FACTOR * abs(value_at(value.real, place) - truth) + abs(truth) / 16
    )
    return Symptom(Where.JITTED_OUTPUT, output, tuple(map(int, place)), truth, slack)


class Steps:
    """The steps of a run. An operand is the very array that an earlier step gave."""

    def __init__(self, run: Run, is_off: Callable[[Array, Value], bool] = is_worse) -> None:
        """`is_off` says whether a compiled result counts as worse than the op-by-op one."""
        self._is_off = is_off
        assert run.graph.program is not None
        ran: list[Step] = []
        self.program, self.outputs = run.graph.program, run.again(ShadowRun(ran.append))
        self.all = [one for one in ran if one.op.is_on_arrays and one.is_live and not one.inside]
        self._varies = {
            id(one.real) for one in (*run.operands, *(one for step in ran for one in step.results))
        }
        self._last_use = {id(one): step.number for step in self.all for one in step.reals}
        self._last_use |= {id(one.real): len(ran) + 1 for one in self.outputs}

    def graph(self, steps: Sequence[Step], results: Sequence[Value]) -> tuple[Graph, dict[Step, Node]]:
        """These steps as a graph, with the node of each. Literals stay in it, for the compiler to fold."""
        graph, places, nodes = Graph(), dict[int, int](), {}

        def place_of(array: Array) -> int:
            if id(array) not in places:
                (places[id(array)],) = graph.add(Given("given", value=array), (), [array.dtype.name], Place())
                graph.parameters += [places[id(array)]] if array.ndim or id(array) in self._varies else []
            return places[id(array)]

        for step in steps:
            added = graph.add(
                step.op, list(map(place_of, step.reals)), [one.dtype.name for one in step.outputs], step.place
            )
            places.update(zip(map(id, step.outputs), added, strict=True))
            nodes[step] = graph.nodes[added[0]]
        graph.outputs = [Output(place_of(one.real)) for one in results]
        return graph, nodes

    def worse(
        self, steps: Sequence[Step], results: Sequence[Value] = (), barriers: Collection[Step] = ()
    ) -> Value | None:
        """The first of the results, or else of those used later, that is worse in one program."""
        made = (one for step in steps for one in step.results)
        results = results or [
            one for one in made if self._last_use.get(id(one.real), np.inf) > steps[-1].number
        ]
        graph, nodes = self.graph(steps, results)
        fused = self.program.compiled_together(graph, [nodes[one] for one in barriers])
        return next((one for new, one in zip(fused, results, strict=True) if self._is_off(new, one)), None)

    def fewest(self) -> tuple[list[Step], Value] | None:
        """The fewest steps that give a worse result together, and that result."""
        if not (self.all and self.worse(self.all)):
            return None
        steps = self.all[
            : bisect_left(range(len(self.all)), True, 1, key=lambda end: bool(self.worse(self.all[:end])))
        ]
        result = self.worse(steps)
        if result is None or not self.worse(steps := _needed(steps, result), [result]):
            return None
        steps = steps[
            -bisect_left(
                range(len(steps)), True, 1, key=lambda count: bool(self.worse(steps[-count:], [result]))
            ) :
        ]
        for step in steps[:-1] if len(steps) <= self.program.most_trials else ():
            fewer = _needed([one for one in steps if one is not step], result)
            if len(fewer) < len(steps) and self.worse(fewer, [result]):
                steps = fewer
        return steps, result


def _needed(steps: Sequence[Step], result: Value) -> list[Step]:
    wanted, kept = {id(result.real)}, []
    for step in reversed(steps):
        if any(id(one) in wanted for one in step.outputs):
            wanted.update(map(id, step.reals))
            kept.append(step)
    return kept[::-1]


def described(steps: Sequence[Step]) -> tuple[Maker, dict[str, Any]]:
    """The last step on the line that has most of them, and the facts that name them all."""
    counted = [one for one in steps if one.op.runs_kernel and one.op.name != "broadcast_in_dim"] or steps
    counts = Counter(step.place.line for step in reversed(counted))
    line, names = counts.most_common(1)[0][0], list(dict.fromkeys(step.op.name for step in steps))
    facts = {"count": len(steps), "ops": names, "lines": list(reversed(counts))}
    return next(step for step in reversed(steps) if step.place.line == line).maker(), facts


def _with_steps(fusion: Fusion, every: Steps, steps: Sequence[Step], result: Value) -> Fusion:
    maker, facts = described(steps)
    facts = {**fusion.fault.facts, **facts}
    floats = [dtype_of(one) for step in steps for one in step.outputs if is_float(one)]
    graph, _ = every.graph(steps, [result])
    return replace(
        fusion,
        fault=replace(fusion.fault, reason="fused lines", facts=facts),
        place=maker.place,
        dtype=max(floats, key=lambda one: one.roundoff).name if floats else "",
        part=(graph, _symptom(0, every.program.compiled_together(graph)[0], result)),
    )


def _remedies(run: Run, every: Steps, fewest: tuple[list[Step], Value] | None, output: int) -> Iterator[str]:
    """The changes that were tried, and made the whole model right."""
    steps, result = fewest or ([], run.outputs[output])
    for step in steps[:-1][: every.program.most_trials]:
        if not (
            every.worse(steps, [result], [step]) or every.worse(every.all, [every.outputs[output]], [step])
        ):
            yield f"{every.program.barrier_after(step.op.name)} at {step.place.line}"
    for options, outputs in every.program.with_other_options():
        if not is_worse(outputs[output], run.outputs[output]):
            yield options
