"""How far each line's dots and convolutions move a model's outputs, and which lines must not be cut."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of
from opdiff.model import records
from opdiff.model.formula import norm_apart
from opdiff.model.source import ModelSource, source_of
from opdiff.model.traced import Traced
from opdiff.runners.cutting import Cut, cut_of
from opdiff.runners.preview import evaluated, rewritten
from opdiff.settings import Tolerance


@dataclass
class Line:
    stack: list[str]
    equation: Any
    """The first of the line's dots and convolutions that the chip cuts."""
    cut: Cut
    equations: set[Any] = field(default_factory=set)


@dataclass(frozen=True)
class Movement:
    """Of the output that is furthest past its tolerance."""

    norm: float = 0.0
    excess: float = 0.0
    output: int = 0


class Preview:
    def __init__(self, source: ModelSource, traced: Traced, chip: str, tolerance: Tolerance) -> None:
        self._source, self._traced, self._chip, self._tolerance = source, traced, chip, tolerance
        self.lines: dict[str, Line] = {}
        """By `file:line`, in the order of the program."""
        self.uncut = 0
        """How many dots and convolutions the chip leaves as they are."""
        self._movements = {frozenset[str](): Movement()}
        rewritten(traced.jaxpr, self._note)
        self.plain = self.outputs(())

    def _stack(self, equation: Any, outer: Iterable[Any]) -> list[str]:
        return reduce(lambda stack, one: self._source.stack_of(one, stack), (*outer, equation), list[str]())

    def _note(self, equation: Any, outer: tuple[Any, ...]) -> None:
        if cut := cut_of(equation, self._chip):
            stack = self._stack(equation, outer)
            self.lines.setdefault(source_of(stack), Line(stack, equation, cut)).equations.add(
                (*outer, equation)
            )
        else:
            self.uncut += 1

    def outputs(self, cut_lines: Collection[str]) -> list[Array]:
        """With the other lines in float32, as `precision="highest"` has them."""
        places = {place for name in cut_lines for place in self.lines[name].equations}
        program = rewritten(
            self._traced.jaxpr,
            lambda one, outer: cut_of(one, self._chip) if (*outer, one) in places else None,
        )
        with self._source.blamed("cannot be run"):
            return records.storable_outputs(self._traced, evaluated(program, self._traced.arrays))

    def movement(self, cut_lines: Iterable[str], outputs: list[Array] | None = None) -> Movement:
        """`outputs` are those for these lines, if the caller has them."""
        if (key := frozenset(cut_lines)) not in self._movements:
            pairs = enumerate(zip(outputs or self.outputs(key), self.plain, strict=True))
            self._movements[key] = max(
                (self._of_output(at, *pair) for at, pair in pairs), key=lambda one: one.excess
            )
        return self._movements[key]

    def _of_output(self, at: int, moved: Array, plain: Array) -> Movement:
        norm, dtype = norm_apart(moved, plain), dtype_of(plain)
        if not dtype.is_inexact:
            return Movement(norm, 0.0 if np.array_equal(moved, plain) else np.inf, at)
        # A product of float32 is no better than float32, whatever it is cast to.
        step = 2 * max(dtype.roundoff, 2.0**-24)
        return Movement(norm, norm / (self._tolerance.for_bits(dtype.real.bits) * step), at)

    def ranked(self) -> list[str]:
        """By how far each line alone moves the outputs."""
        return sorted(
            self.lines, key=lambda name: (-self.movement([name]).excess, -self.movement([name]).norm)
        )

    def fewest_to_keep(self) -> list[str]:
        """The lines that must stay in float32. The others were cut together, the most harmless first."""
        if self.movement(self.lines).excess <= 1:
            return []
        cut: list[str] = []
        for name in reversed(ranked := self.ranked()):
            if self.movement([name]).excess <= 1 and self.movement([*cut, name]).excess <= 1:
                cut.append(name)
        return [name for name in ranked if name not in cut]
