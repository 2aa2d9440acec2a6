"""The remedy of a `formula` fault: the fewest lines to compute in a wider dtype, and the usual rewrite."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from opdiff.cases import DTYPES, Array, DType
from opdiff.checks.formula import VICTIM
from opdiff.checks.result import Symptom, Where
from opdiff.checks.run import Run
from opdiff.checks.shares import effect_of
from opdiff.errors import Unchecked
from opdiff.graph import SUMS, Graph, LoopWatch, Maker, Node, Role, Step, Value, is_float
from opdiff.graph.choices import ChoosingRun
from opdiff.graph.spill import stowed
from opdiff.judge import Diagnosis, Fault
from opdiff.judge.apart import error_of, harmful, norm_apart

MOST_RERUNS = 32
"""For all findings of a model together."""
_MOST_STEPS = 20_000
"""A widened loop runs op by op. One that this would give more steps is not tried."""
_SIZES = (2, 4, 8)
"""So many of the nearest lines are tried, if the finding's own is not enough."""
_ROUNDINGS = 64
"""An output within so many roundings of float64, and a quarter of a harmful error, needs no further line."""
_LEAST_SHARE = 0.2
"""A smaller gain may be luck."""
_NOT_FINITE = "stops being finite"
_CAST = "convert_element_type"
_LONG_SUMS = ("reduce_sum", "cumsum", "scatter-add", "scatter_add", "dot_general")
_RUNNING_SUM = "for a running sum, keep the accumulator in a wider dtype, or sum in blocks"
_CHOICE = "for a near tie, compute the scores in a wider dtype, and choose before rounding them"
_PAST_WIDENING = {
    "lost update": "for a swallowed update, store master weights in a wider dtype, and cast a copy for use",
    "never finite": "for a mask that hides everything, leave an element unmasked, or use a finite mask",
    "rounded table": "for a rounded table, build it in a wider dtype, and keep it so until it has been used",
    "loses float64": "float64 is the widest dtype, so rewrite the line, as with expm1, log1p or centred data",
    "unwritten": "for unwritten memory, initialise the accumulator, and mask the padding of each block",
}
"""By reason, the advice for faults that no wider line removes, or that have no truth to hold a rerun to."""
_REWRITES = {
    ("amplifies", (*SUMS, *_LONG_SUMS)): "for a cancellation, avoid the difference of nearly equal numbers, "
    "as by centring the data before squaring it",
    ("amplifies", ("log",)): "for a logarithm near 1, pass the small part to log1p",
    ("amplifies", ("sin", "cos", "tan", "rem")): "for a large angle, reduce it before it is rounded",
    (_NOT_FINITE, ("exp", "expm1", "exp2")): "for an overflow in exp, subtract the maximum first, "
    "or use softmax, logsumexp or softplus",
    (_NOT_FINITE, ("log", "log1p")): "for a logarithm of 0 or less, stay in logarithms, "
    "as log_softmax does, or clamp its operand",
    (_NOT_FINITE, ("sqrt", "rsqrt")): "for a root of 0 or less, clamp its operand to a small positive number",
    (_NOT_FINITE, ("div",)): "for a division by 0 or by infinity, rescale or guard the divisor first",
    (_NOT_FINITE, (_CAST,)): "for an overflow in a narrowing cast, scale or clamp the values first",
    (_NOT_FINITE, ()): "for an overflow or an operand outside the op's domain, rescale or clamp the "
    "operands, or store the result in a dtype that holds it",
    ("rounds off", (_CAST,)): "for a narrowing cast, cast later, after the step that needs the digits",
    ("rounds off", _LONG_SUMS): _RUNNING_SUM,
    ("swallows", ()): _RUNNING_SUM,
    ("piles up", ()): "for errors that pile up in a loop, carry its state in a wider dtype",
    ("other choice", ()): _CHOICE,
    ("other integers", ()): _CHOICE,
}
"""By reason and ops. The first that fits counts, and one without ops fits any."""
_OTHERWISE = "for a result that is this sensitive, rescale its operands, or store them in a wider dtype"


class Remedies:
    def __init__(self, run: Run) -> None:
        self._run, self.reruns = run, 0
        self._errors: dict[tuple[frozenset[str], str], list[float]] = {}
        """By the lines and their dtype, the error of each output."""
        self._tried: dict[tuple[str, int], str] = {}
        self._reads: dict[str, set[str]] = defaultdict(set)
        """By line, the lines whose results it reads. The first rerun fills it."""

    def added(self, fault: Fault, maker: Maker, share: float | None, symptoms: Sequence[Symptom]) -> Fault:
        """The fault, with a remedy if it is a formula's."""
        if fault.diagnosis is not Diagnosis.FORMULA or "remedy" in fault.facts:
            return fault
        fitting = (
            text
            for (reason, ops), text in _REWRITES.items()
            if reason == fault.reason and (maker.op in ops or not ops)
        )
        advice, tried = _PAST_WIDENING.get(fault.reason) or next(fitting, _OTHERWISE), ""
        if fault.reason == _NOT_FINITE and not np.isfinite(fault.true_value or 0):
            advice += ". It is not finite in float64 either"
        elif fault.reason not in _PAST_WIDENING:
            if (key := (maker.place.line, self._harmed(maker, symptoms))) not in self._tried:
                self._tried[key] = self._search(*key, DTYPES[maker.dtype], share)
            tried = self._tried[key]
        remedy = f"{tried}. Advice, not tried: {advice}" if tried else f"advice, not tried: {advice}"
        return replace(fault, facts={**fault.facts, "remedy": remedy, "is_advice": not tried})

    def _harmed(self, maker: Maker, symptoms: Sequence[Symptom]) -> int:
        """The output to measure. A symptom may be at another line's NaN, which this one does not reach."""
        histories = enumerate(one.history for one in self._run.outputs)
        reached = [at for at, one in histories if maker.number in (one.origin, one.marks.get(VICTIM))]
        shown = [one.number for one in symptoms if one.where is Where.OUTPUT]
        outputs = [at for at in shown if at in reached] or reached or shown or range(len(self._before))
        return max(outputs, key=self._before.__getitem__)

    @cached_property
    def _before(self) -> list[float]:
        return self._errors_of(self._run.outputs)

    def _search(self, line: str, output: int, dtype: DType, share: float | None) -> str:
        """What a rerun has confirmed, in words. It is empty if none has."""
        run, before = self._run, self._before[output]
        dtypes = [one for one in (run.outputs[output].history.narrowest, dtype) if one and one.is_inexact]
        if not (before and dtypes and self.reruns < MOST_RERUNS):
            return ""
        dtype = max(dtypes, key=lambda one: one.roundoff)
        if run.outputs[1:] and line and math.isfinite(before):  # The given share is of all outputs together.
            self.reruns, share = self.reruns + 1, effect_of(run, line, only=output).share
        is_minor = (share or 0) < _LEAST_SHARE
        goal = _goal(before, 1.0 if is_minor else share or 0, dtype)
        for wider in (name for name in ("float32", "float64") if DTYPES[name].bits > dtype.real.bits):
            if not (lines := self._fewest(line, wider, output, goal)):
                continue
            # The gain may all be that of another finding's lines.
            if is_minor and line and self._error(lines - {line}, wider, output) <= goal:
                return ""
            named = ", ".join(sorted(lines, key=lambda one: (len(one), one)))
            where = "the whole model" if "" in lines else named
            return (
                f"compute {where} in {wider}, which takes the error of {run.output_name(output)} from "
                f"{f'{before:.2g}' if math.isfinite(before) else 'NaN or infinity'} "
                f"to {self._error(lines, wider, output):.2g}"
            )
        return ""

    def _fewest(self, line: str, wider: str, output: int, goal: float) -> frozenset[str]:
        """The lines that bring the output's error down to the goal. The whole model has "" among them."""

        def helps(lines: frozenset[str]) -> bool:
            return self._error(lines, wider, output) <= goal

        if line and helps(frozenset([line])):
            return frozenset([line])
        if not helps(every := frozenset(["", *(one.place.line for one in self._run.graph.walk())])):
            return frozenset()
        nearest = self._nearest([line] if line else list(self._run.outputs[output].history.growth))
        lines = next(filter(helps, (frozenset(nearest[:size]) for size in _SIZES)), every)
        for one in reversed(nearest) if lines != every else ():
            if one in lines and helps(lines - {one}):
                lines -= {one}
        return lines

    def _nearest(self, starts: list[str]) -> list[str]:
        """The lines that lead to these or follow from them, by their distance."""
        found, earlier, later = dict.fromkeys(starts), set(starts), set(starts)
        for _ in range(_SIZES[-1]):
            earlier |= {one for line in earlier for one in self._reads[line]}
            later |= {line for line, reads in self._reads.items() if reads & later}
            found |= dict.fromkeys([*sorted(earlier), *sorted(later)])
        return list(filter(None, found))

    def _error(self, lines: frozenset[str], wider: str, output: int) -> float:
        """The output's error with these lines widened. It is infinite if that could not be tried."""
        if lines and (lines, wider) not in self._errors and self.reruns < MOST_RERUNS:
            self._errors[lines, wider] = []
            with suppress(Unchecked), np.errstate(all="ignore"):
                widened = _Widened(self._run, lines, wider, self._reads)
                self.reruns += 1
                self._errors[lines, wider] = self._errors_of(widened.run(self._run.graph))
        return errors[output] if (errors := self._errors.get((lines, wider))) else math.inf

    def _errors_of(self, outputs: Sequence[Value]) -> list[float]:
        # A widened run makes its own choices, so it is held to a float64 run that does too.
        pairs = zip(outputs, (self._run.in_float64 or self._run).outputs, strict=True)
        return [
            math.inf if math.isinf(norm_apart(one.real, true.best)) else error_of(one.real, true.best)
            for one, true in pairs
        ]


def _goal(before: float, share: float, dtype: DType) -> float:
    """The error that a remedy must reach: near what is left if the line is right, and clearly less."""
    if math.isinf(before):
        return harmful(dtype)
    left = before * (1 - share)
    return min(max(2 * left, min(_ROUNDINGS * dtype.roundoff, harmful(dtype) / 4)), (before + left) / 2)


class _Widened(ChoosingRun):
    """A run with some lines in a wider dtype. A shadow is here the unrounded value, which only they read."""

    stays_inside = True

    def __init__(self, run: Run, lines: frozenset[str], wider: str, reads: dict[str, set[str]]) -> None:
        super().__init__(run.first)
        self._lines, self._wider, self._reads = lines, wider, reads
        loops = run.first.loops
        bodies = [body for body in loops if any(one.place.line in lines for one in body.walk())]
        if sum((loops[one].rounds - loops[one].opened) * len(one.nodes) for one in bodies) > _MOST_STEPS:
            raise Unchecked("its loops are too long to run op by op")
        self._opened = {loops[body].loop for body in bodies}

    def given(self, node: Node) -> Value:
        """A literal takes the dtype of its line, but a weight or a table stays as it is stored."""
        value = super().given(node)
        return value if node.role is Role.LITERAL else Value(value.real)

    def evaluate(self, step: Step) -> Sequence[Value]:
        line, reals = step.place.line, step.op.real(step.reals)
        if step.is_live:
            self._reads[line].update(one.maker.place.line for one in step.operands if one.maker)
        is_widened = line in self._lines and any(map(is_float, (*reals, *step.reals)))
        if not (wide := is_widened and step.op.wide([one.best for one in step.operands])):
            return [Value(stowed(real), maker=step.maker(real)) for real in reals]
        return [self._rounded(step, real, exact) for real, exact in zip(reals, wide, strict=True)]

    def _rounded(self, step: Step, real: Array, exact: Array) -> Value:
        exact, kept = np.broadcast_to(exact, real.shape), None
        if is_float(real):
            exact = kept = stowed(exact.astype(np.promote_types(real.dtype, self._wider)))
        return Value(stowed(exact.astype(real.dtype)), kept, maker=step.maker(real))

    def opens_round(self, watch: LoopWatch) -> bool:
        return watch.loop in self._opened or super().opens_round(watch)

    def whole_round(self, body: Graph, arguments: list[Value]) -> list[Value]:
        assert body.whole is not None
        pairs = zip(body.whole.real([one.real for one in arguments]), self.loops[body].makers, strict=True)
        return [Value(real, maker=maker) for real, maker in pairs]
