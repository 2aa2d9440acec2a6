"""How far each line's dots and convolutions move a model's outputs, and which lines must not be cut."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from opdiff.cases import Array, dtype_of
from opdiff.graph import Graph, Node
from opdiff.judge.apart import norm_apart
from opdiff.runners.cutting import PRODUCTS
from opdiff.settings import Tolerance


@dataclass(frozen=True)
class Movement:
    """How far the output moves that is furthest past its tolerance."""

    norm: float = 0.0
    excess: float = 0.0
    output: int = 0


class Preview:
    def __init__(self, graph: Graph, chip: str, tolerance: Tolerance) -> None:
        self._graph, self.chip, self._tolerance = graph, chip, tolerance
        self._products = [one for one in graph.walk() if one.op.name in PRODUCTS]
        self.lines: dict[str, list[Node]] = {}
        """By `file:line` and in the order of the program, the dots and convolutions that the chip cuts."""
        for node in (one for one in self._products if one.op.cut_on(chip)):
            self.lines.setdefault(node.place.line, []).append(node)
        self.uncut = len(self._products) - sum(map(len, self.lines.values()))
        self._with_cut = cache(lambda op, is_cut: op.with_cut(op.cut_on(chip) if is_cut else None))
        self._movements = {frozenset[str](): Movement()}
        self.plain = self.outputs(())

    def outputs(self, cut_lines: Collection[str]) -> list[Array]:
        """The outputs with these lines cut, and the others in float32, as `precision="highest"` has them."""

        def product(node: Node, *operands: Array) -> Array:
            return self._with_cut(node.op, node.place.line in cut_lines).real(operands)[0]

        return self._graph.run(replace={node: partial(product, node) for node in self._products})

    def movement(self, cut_lines: Iterable[str], outputs: list[Array] | None = None) -> Movement:
        """How far cutting these lines moves the outputs. A caller may have those already."""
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
        """The lines, by how far each alone moves the outputs."""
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
