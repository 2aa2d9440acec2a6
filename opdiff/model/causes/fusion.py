"""The fewest equations that are worse when compiled together than one by one, and what cures them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from opdiff.cases import Array, dtype_of, widen
from opdiff.cases.memory import largest
from opdiff.judge import Diagnosis, Fault
from opdiff.model import jaxprs
from opdiff.model.causes import checks
from opdiff.model.causes.run import Run
from opdiff.model.equation import stored_form
from opdiff.model.formula import norm_apart, value_at
from opdiff.model.jaxprs import is_inexact
from opdiff.model.outputs import gaps, outputs_apart
from opdiff.model.place import Place
from opdiff.model.transcript import Transcript, parameters
from opdiff.model.value import Value
from opdiff.model.walk import Step, Walk
from opdiff.report import slips
from opdiff.scripts import script
from opdiff.settings import Tolerance

_FACTOR = 4
_MOST_TRIED_ALONE = 48
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"xla_allow_excess_precision": False},
    {"xla_disable_hlo_passes": "algsimp"},
    {"xla_disable_hlo_passes": "fusion"},
)


def is_worse(fused: Array, value: Value) -> bool:
    """Than op by op. A lucky result there is no measure, so the largest error on its way counts too."""
    if not is_inexact(value.real):  # Values that are within rounding of each other may change places.
        return bool(
            np.mean(fused != stored_form(value.real))
            > (_FACTOR**2 * value.history.error if fused.size else 1)
        )
    if (np.isfinite(value.real) & ~np.isfinite(fused)).any():
        return True
    usual = max(
        norm_apart(value.real, value.best), min(value.history.error, 1), dtype_of(value.real).roundoff
    )
    return norm_apart(fused, value.best) > _FACTOR * usual


@dataclass
class Fusion:
    fault: Fault
    share: float
    place: Place
    dtype: str = ""
    remedy: str = ""
    operands: Sequence[Array] = ()
    lines: Sequence[str] = ()
    """With the `operands`, a script that needs nothing else."""
    checks: Sequence[Sequence[str]] = ()


def fusion_of(run: Run, fused: Sequence[Array], tolerance: Tolerance) -> Fusion | None:
    """`fused` has each output of the jitted model."""
    steps, shadows = ([stored_form(getattr(one, name)) for one in run.outputs] for name in ("real", "best"))
    excused = run.right_together(fused)
    worse = [
        new if at not in excused and is_worse(new, run.outputs[at]) else steps[at]
        for at, new in enumerate(fused)
    ]
    if not (fault := outputs_apart(worse, steps, shadows, tolerance, "fused", run.traced.output_names)):
        return None
    at = fault.facts["at"]
    value, fault = run.outputs[at], replace(fault, diagnosis=Diagnosis.FUSION)
    error = norm_apart(fused[at], shadows[at])
    share = (
        max(1 - norm_apart(steps[at], shadows[at]) / error, 0) if 0 < error < np.inf and fault.error else 1.0
    )
    index, check = _check(fused[at], value)
    found = Fusion(
        fault, share, Place(), checks=[[f"got = jax.jit(f)(arrays)[{at}][{index}].item()", *check]]
    )
    graph = _Graph(run)
    cut = graph.fewest()
    found.remedy = next(_remedies(run, graph, cut, at), "")
    return _with_cut(found, graph, cut) if cut else found


def _check(fused: Array, value: Value) -> tuple[tuple[int, ...], list[str]]:
    right = np.where(
        np.isfinite(stored_form(value.best)), stored_form(value.best), widen(stored_form(value.real))
    )
    gap, place = largest(gaps, fused, right)
    index = tuple(map(int, place))
    truth = value_at(right, index)
    usual = abs(value_at(stored_form(value.real), index) - truth)
    return index, checks.near(truth, gap / 2 if np.isfinite(gap) else _FACTOR * usual + abs(truth) / 16)


@dataclass(frozen=True)
class _Cut:
    steps: Sequence[Step]
    result: Value


class _Graph:
    """The equations as they ran. An operand is the very array that an earlier one gave."""

    def __init__(self, run: Run) -> None:
        ran: list[Step] = []
        self.outputs = run.again(Walk(run.source, ran.append, run.programs))
        self.steps = [one for one in ran if one.program and not (one.is_dead or one.inside)]
        self._varies = {id(one.real) for one in run.operands} | {
            id(one.real) for step in ran for one in step.values
        }
        self._last_use = {id(one): step.number for step in self.steps for one in step.operands}
        self._last_use |= {id(one.real): len(ran) + 1 for one in self.outputs}

    def operands(self, steps: Sequence[Step]) -> list[Any]:
        """Literals stay in the program, since the compiler folds them."""
        made = {id(one.real) for step in steps for one in step.values}
        given = (one for step in steps for one in step.operands if id(one) not in made)
        return list({id(one): one for one in given if id(one) in self._varies or one.ndim}.values())

    def function(
        self, steps: Sequence[Step], results: Sequence[Value], barriers: Collection[int] = ()
    ) -> Callable[..., list[Any]]:
        names = list(map(id, self.operands(steps)))

        def together(*operands: Any) -> list[Any]:
            values = dict(zip(names, operands, strict=True))
            for step in steps:
                assert step.program is not None
                outputs = jaxprs.bind(
                    step.program.equation, [values.get(id(one), one) for one in step.operands]
                )
                outputs = lax.optimization_barrier(outputs) if step.number in barriers else outputs
                values.update(zip((id(one.real) for one in step.values), outputs, strict=True))
            return [values.get(id(one.real), one.real) for one in results]

        return together

    def worse(
        self, steps: Sequence[Step], results: Sequence[Value], barriers: Collection[int] = ()
    ) -> Value | None:
        """The first of these results that is worse when the steps are one program."""
        fused = jax.jit(self.function(steps, results, barriers))(*self.operands(steps))
        return next(
            (one for new, one in zip(fused, results, strict=True) if is_worse(stored_form(new), one)), None
        )

    def _leaving(self, steps: Sequence[Step]) -> list[Value]:
        values = (one for step in steps for one in step.values)
        return [one for one in values if self._last_use.get(id(one.real), np.inf) > steps[-1].number]

    def fewest(self) -> _Cut | None:
        steps = self.steps
        if not (steps and self.worse(steps, self._leaving(steps))):
            return None
        end = _least(len(steps), lambda count: bool(self.worse(steps[:count], self._leaving(steps[:count]))))
        results = self._leaving(steps := steps[:end])
        result = self.worse(steps, results)
        assert result is not None
        if not self.worse(steps := _needed(steps, result), [result]):
            return None
        steps = steps[-_least(len(steps), lambda count: bool(self.worse(steps[-count:], [result]))) :]
        for step in steps[:-1] if len(steps) <= _MOST_TRIED_ALONE else ():
            fewer = _needed([one for one in steps if one is not step], result)
            if len(fewer) < len(steps) and self.worse(fewer, [result]):
                steps = fewer
        return _Cut(steps, result)


def _least(most: int, holds: Callable[[int], bool]) -> int:
    """A count for which it holds and for one less does not. It holds for `most`."""
    low = 0
    while most - low > 1:
        middle = (low + most) // 2
        low, most = (low, middle) if holds(middle) else (middle, most)
    return most


def _needed(steps: Sequence[Step], result: Value) -> list[Step]:
    wanted, kept = {id(result.real)}, []
    for step in reversed(steps):
        if any(id(one.real) in wanted for one in step.values):
            wanted.update(map(id, step.operands))
            kept.append(step)
    return kept[::-1]


def _with_cut(found: Fusion, graph: _Graph, cut: _Cut) -> Fusion:
    counts = Counter(step.place.line for step in reversed(cut.steps) if step.primitive != "broadcast_in_dim")
    line = counts.most_common(1)[0][0] if counts else cut.steps[-1].place.line
    place = next(step.place for step in reversed(cut.steps) if step.place.line == line)
    names = list(dict.fromkeys(step.primitive for step in cut.steps))
    facts = {"count": len(cut.steps), "ops": slips.some(names), "lines": slips.some(list(reversed(counts)))}
    fault = replace(found.fault, reason="fused lines", facts={**found.fault.facts, **facts})
    floats = [dtype_of(one.real) for step in cut.steps for one in step.values if is_inexact(one.real)]
    dtype = max(floats, key=lambda one: one.roundoff).name if floats else ""
    found = replace(found, fault=fault, place=place, dtype=dtype)
    operands, together = graph.operands(cut.steps), graph.function(cut.steps, [cut.result])
    if any(map(jaxprs.is_key, operands)) or not script.fits_a_script(operands):
        return found
    with suppress(NotImplementedError):
        function = Transcript(through_lax=True).of(lambda *arrays: together(*arrays)[0], operands)
        index, check = _check(np.asarray(jax.jit(together)(*operands)[0]), cut.result)
        call = f"got = jax.jit(f)({parameters(len(operands))})[{index}].item()"
        return replace(found, operands=operands, lines=["", "", *function, "", "", call, *check])
    return found


def _remedies(run: Run, graph: _Graph, cut: _Cut | None, output: int) -> Iterator[str]:
    """Each has cured the whole model."""
    for step in cut.steps[:-1][:_MOST_TRIED_ALONE] if cut else ():
        assert cut is not None
        cures = partial(graph.worse, barriers=[step.number])
        if not cures(cut.steps, [cut.result]) and not cures(graph.steps, [graph.outputs[output]]):
            yield f"jax.lax.optimization_barrier on the result of {step.primitive} at {step.place.line}"
    for options in _OPTIONS:
        with suppress(jax.errors.JaxRuntimeError):
            outputs = run.traced.staged.lower().compile(options)(*run.traced.arrays)
            if not is_worse(stored_form(jax.tree.leaves(outputs)[output]), run.outputs[output]):
                yield f"jax.jit(..., compiler_options={options})"
