"""One op as it ran beside float64, and which step answers for each of its results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.graph.graph import Node
from opdiff.graph.op import Op
from opdiff.graph.place import Place
from opdiff.graph.value import Maker, Value
from opdiff.judge import Fault

SUMS = ("add", "add_any", "sub")
_CLIPS = ("max", "min", "clamp")
_SAMPLE = 256
_DECAY = 0.99
"""A product with a number between this and 1 is an update, as a sum is."""


@dataclass(eq=False)
class Step:
    node: Node
    op: Op
    number: int
    """Its position in the run, from 1."""
    place: Place
    operands: Sequence[Value]
    results: Sequence[Value] = ()
    inside: Sequence[Value] = ()
    """For a kernel with a body: the results of that, run op by op."""
    chosen: Sequence[Array] = ()
    """Its results in float64, if those have other indices or booleans than the real ones."""
    faults: list[Fault] = field(default_factory=list)
    """What a check has found in it."""

    @property
    def is_live(self) -> bool:
        return any(one.is_live for one in self.node.results)

    @property
    def reals(self) -> list[Any]:
        """The operands that the real op got."""
        return [one.real for one in self.operands]

    @property
    def outputs(self) -> list[Any]:
        """The results that the real op gave."""
        return [one.real for one in self.results]

    @property
    def inherited(self) -> float:
        """The largest relative error of its operands."""
        return max((one.error for one in self.operands), default=0.0)

    def maker(self, real: Any = None, swallowed: float | None = None) -> Maker:
        """The step itself as the maker of an array, by default its first result."""
        real = self.outputs[0] if real is None else real
        return Maker(self.op.name, self.number, self.place, real.dtype.name, real.shape, swallowed)

    def answering_for(self, real: Array) -> Maker | None:
        """The maker of one of its results. An op that only passes elements on names an earlier one."""
        name, makers = self.op.name, [one.maker for one in self.operands if one.maker]
        if name in SUMS and len(self.operands) == 2:
            adds_constant = real.ndim > 0 and any(
                one.real.ndim == 0 and not one.maker for one in self.operands
            )
            return replace(self.maker(real, _swallowed(self.operands, real)), adds_constant=adds_constant)
        if self.op.adds or self._is_decay:
            return self.maker(real, 0.0)
        if name in _CLIPS and (sums := [one for one in makers if one.swallowed is not None]):
            return sums[0]
        latest = max(makers, key=lambda one: one.number, default=None)
        if self.op.is_cast and latest and latest.swallowed is not None:
            return replace(latest, dtype=real.dtype.name)  # A sum that is stored in another dtype.
        return latest if self.op.only_picks or self.op.only_copies else self.maker(real)

    @property
    def _is_decay(self) -> bool:
        factors = (one.best for one in self.operands if one.real.ndim == 0 and one.real.dtype.kind != "c")
        return self.op.name == "mul" and any(_DECAY < float(one) < 1 for one in factors)


def _swallowed(operands: Sequence[Value], real: Array) -> float | None:
    """The share of a sum's elements that equal one term although the other is not 0.

    None if the smaller term is mostly rounding error itself, as the mean of centred data is.
    """
    if not real.size:
        return None
    smaller = min(operands, key=lambda one: np.abs(widen(one.real.flat[:_SAMPLE])).mean())
    if smaller.error > 0.5:
        return None
    left, right = (np.broadcast_to(one.real, real.shape) for one in operands)
    count = sum(
        np.count_nonzero(((result == first) & (second != 0)) | ((abs(result) == abs(second)) & (first != 0)))
        for result, first, second in in_pieces(real, left, right)
    )
    return count / real.size
