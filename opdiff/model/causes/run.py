"""A model that has been walked once, and what is found out about it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import NO_TRANSFORM, WHOLE_MODEL, Array, widen
from opdiff.cases.memory import largest
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.model.equation import Programs
from opdiff.model.formula import harmful, norm_apart, value_at
from opdiff.model.jaxprs import is_inexact
from opdiff.model.place import Place
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.model.value import Maker, Value
from opdiff.model.walk import Walk

_SAMPLE, _NEGLIGIBLE = 256, 0.01


class Element(NamedTuple):
    output: int
    place: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    source: ModelSource
    traced: Traced
    operands: Sequence[Value]
    outputs: Sequence[Value]
    programs: Programs

    def again(self, walk: Walk) -> list[Value]:
        return walk.whole(self.traced.jaxpr, self.operands)

    def floats(self) -> dict[int, Value]:
        """The outputs that can have an error, by their number."""
        return {at: one for at, one in enumerate(self.outputs) if is_inexact(one.real) and one.real.size}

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
        value = self.outputs[output]
        return Element(output, tuple(map(int, largest(_misses, value.real, value.best)[1])))

    def fault_at(self, element: Element, reason: str, facts: Mapping[str, object]) -> Fault:
        value = self.outputs[element.output]
        return Fault(
            Cause.ACCURACY,
            Blame.NEITHER,
            subject_value=value_at(value.real, element.place),
            true_value=value_at(value.best, element.place),
            reason=reason,
            facts={**facts, "name": self.traced.output_names[element.output]},
            diagnosis=Diagnosis.FORMULA,
        )


def _is_right(values: Sequence[Value]) -> bool:
    limits = (harmful(one.history.narrowest) for one in values if one.history.narrowest)
    return pooled_error(values) < max([_NEGLIGIBLE, *limits])


def pooled_error(values: Sequence[Value]) -> float:
    """Relative, as if they were one array."""
    sizes = [float(np.linalg.norm(np.nan_to_num(widen(one.best), posinf=0, neginf=0))) for one in values]
    gaps = [norm_apart(one.real, one.best) * size for one, size in zip(values, sizes, strict=True) if size]
    return math.hypot(*gaps) / math.hypot(*sizes) if gaps else 0.0


def _misses(real: Any, shadow: Any) -> Any:
    """What float64 does not give comes first, then what is not finite in both."""
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(widen(real) - widen(shadow)), nan=np.inf, posinf=np.inf)
    return np.where(np.isfinite(shadow), gaps, np.where(np.isfinite(real), 0, np.finfo(np.float64).max))


@dataclass
class Found:
    """A case that is about a line or an argument in the whole run, and not about one equation."""

    variant: str
    maker: Maker
    fault: Fault | None
    """None if it was checked and is right."""
    share: float | None = None
    checks: Sequence[Sequence[str]] = field(default_factory=list)
    """The ends of scripts that may show it, the best first."""
    transform: str = NO_TRANSFORM
    note: str = ""
    is_unchecked: bool = False
    """The note says why."""

    @classmethod
    def not_checked(cls, variant: str, maker: Maker, why: str, transform: str = NO_TRANSFORM) -> "Found":
        return cls(variant, maker, None, transform=transform, note=why, is_unchecked=True)


WHOLE = Maker(WHOLE_MODEL, 0, Place(), "float32", ())
"""Stands for the model where no line answers for something."""
