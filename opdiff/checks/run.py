"""A graph that has been run once beside float64. Each check of a model starts from this."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.cases.memory import largest
from opdiff.checks.formula import FormulaRun
from opdiff.checks.result import Symptom, Where
from opdiff.errors import Unchecked
from opdiff.graph import FROM_INPUT, Graph, ShadowRun, Step, Value, While, is_float
from opdiff.graph.choices import ChoosingRun
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import error_of, harmful, norm_apart, value_at

_SAMPLE = 256
_COUNT_SLACK = 0.1
_NEGLIGIBLE = 0.01
"""Weights that are within this of float64 as a whole have been updated rightly."""


class Element(NamedTuple):
    output: int
    place: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    graph: Graph
    operands: Sequence[Value]
    """The values of the graph's parameters."""
    outputs: Sequence[Value]
    first: FormulaRun
    """What the run has seen on its way."""
    notes: list[str] = field(default_factory=list)
    """What checks have seen that is no fault."""

    @classmethod
    def of(
        cls, graph: Graph, observe: Callable[[Step], None] = lambda _: None, bad: Collection[int] = ()
    ) -> "Run":
        """`bad` are the parameters whose NaN or infinities are known to matter."""
        first = FormulaRun(observe)
        operands = [
            one.with_history(origin=FROM_INPUT) if at in bad else one
            for at, one in enumerate(first.arguments(graph))
        ]
        return cls(graph, operands, first.run(graph, operands), first)

    def again(self, interpreter: ShadowRun) -> list[Value]:
        """The outputs of another run on the same arguments."""
        return interpreter.run(self.graph, self.operands)

    def output_name(self, output: int) -> str:
        return dotted(self.graph.outputs[output].name)

    @cached_property
    def in_float64(self) -> "Run | None":
        """The same run, with the outputs' shadows as float64's own indices and branches give them.

        It is None if a loop does not end with those.
        """
        if not self.first.choices:
            return self
        try:
            truths = [one.best for one in self.again(ChoosingRun(self.first))]
        except Unchecked:
            return None
        outputs = [
            one if self.is_only_count(at, true) else replace(one, shadow=true, error=error_of(one.real, true))
            for at, (one, true) in enumerate(zip(self.outputs, truths, strict=True))
        ]
        return replace(self, outputs=outputs)

    def is_only_count(self, output: int, other: Array) -> bool:
        """Whether the output counts the rounds of a loop that converges, and so may well be this near one."""
        real, op = self.outputs[output].real, self.graph.nodes[self.graph.ends[output]].op
        is_count = isinstance(op, While) and dtype_of(real).is_integer
        return is_count and bool((np.abs(real * 1.0 - other) <= np.maximum(_COUNT_SLACK * real, 1)).all())

    def floats(self) -> dict[int, Value]:
        """The outputs that can have an error, by their number."""
        return {at: one for at, one in enumerate(self.outputs) if is_float(one.real) and one.real.size}

    @cached_property
    def updates(self) -> dict[tuple[str, str], dict[int, Array]]:
        """Outputs that are an argument plus something, as weights after a step are, with that argument.

        They are grouped by their line and dtype.
        """
        found: dict[tuple[str, str], dict[int, Array]] = defaultdict(dict)
        for at, value in self.floats().items():
            is_sum = value.maker and value.maker.swallowed is not None and value.shadow is not None
            if value.maker and is_sum and (before := self._nearest_operand(value)) is not None:
                found[value.maker.place.line, value.real.dtype.name][at] = before
        return found

    def _nearest_operand(self, value: Value) -> Array | None:
        def distance(operand: Array) -> float:
            with np.errstate(all="ignore"):
                return float(np.nansum(np.abs(widen(operand.flat[:_SAMPLE]) - value.best.flat[:_SAMPLE])))

        kind = value.real.shape, value.real.dtype
        alike = (one.real for one in self.operands if (one.real.shape, one.real.dtype) == kind)
        return min(alike, key=distance, default=None)

    def groups(self) -> list[list[int]]:
        """The outputs whose error counts as one: those that one line updates, and each other alone."""
        pooled = [list(one) for one in self.updates.values()]
        return [*pooled, *([at] for at in self.floats().keys() - {at for one in pooled for at in one})]

    def right_together(self, reals: Sequence[Array] | None = None) -> set[int]:
        """Updated outputs that are right as a whole, though a small one, such as a bias from 0, may not be.

        Adam makes a whole step of any gradient, also of one that is within rounding of 0.
        """
        values = [replace(one, real=reals[at]) if reals else one for at, one in enumerate(self.outputs)]
        groups = (group for group in self.groups() if group[1:])
        return {at for group in groups if _is_right([values[at] for at in group]) for at in group}

    def worst(self, output: int) -> Element:
        """The element of an output that is furthest from its shadow."""
        value = self.outputs[output]
        return Element(output, tuple(map(int, largest(_misses, value.real, value.best)[1])))

    def fault_at(self, element: Element, reason: str, facts: Mapping[str, object]) -> Fault:
        """A `formula` fault that this element of an output shows."""
        value = self.outputs[element.output]
        return Fault(
            Cause.ACCURACY,
            Blame.NEITHER,
            subject_value=value_at(value.real, element.place),
            true_value=value_at(value.best, element.place),
            reason=reason,
            facts={**facts, "name": self.output_name(element.output)},
            diagnosis=Diagnosis.FORMULA,
        )

    def symptoms(self, element: Element) -> list[Symptom]:
        value = self.outputs[element.output]
        real, right = (value_at(one, element.place) for one in (value.real, value.best))
        if not np.isfinite(real):
            return [Symptom(Where.OUTPUT, *element)]
        return [Symptom(Where.OUTPUT, *element, right, abs(real - right) / 2)]


def dotted(path: str) -> str:
    """A path such as `params['blocks'][0]['kernel']` as `params.blocks[0].kernel`."""
    path = re.sub(r"\[(?:<flat index )?'?(\d+)'?>?\]", r"[\1]", path)
    path = re.sub(r"\['([^']*)'\]", r".\1", path).lstrip(".")
    # Flax NNX wraps each array in a variable.
    return path.removesuffix(".value") if path.count(".") + path.count("[") > 1 else path


def _is_right(values: Sequence[Value]) -> bool:
    limits = (harmful(one.history.narrowest) for one in values if one.history.narrowest)
    return pooled_error(values) < max([_NEGLIGIBLE, *limits])


def pooled_error(values: Sequence[Value]) -> float:
    """Their relative error, as if they were one array."""
    sizes = [float(np.linalg.norm(np.nan_to_num(widen(one.best), posinf=0, neginf=0))) for one in values]
    gaps = [norm_apart(one.real, one.best) * size for one, size in zip(values, sizes, strict=True) if size]
    return math.hypot(*gaps) / math.hypot(*sizes) if gaps else 0.0


def _misses(real: Any, shadow: Any) -> Any:
    """What float64 does not give comes first, then what is not finite in both."""
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(widen(real) * 1.0 - widen(shadow)), nan=np.inf, posinf=np.inf)
    return np.where(np.isfinite(shadow), gaps, np.where(np.isfinite(real), 0, np.finfo(np.float64).max))
