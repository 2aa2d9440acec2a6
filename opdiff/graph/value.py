"""A value in a run beside float64: its real bits, its shadow, and where its error comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, DType, dtype_of
from opdiff.graph.op import is_float, widened
from opdiff.graph.place import Place
from opdiff.judge.apart import error_of

_MOST_SOURCES = 4
FROM_INPUT = -1
"""The origin of a NaN that came in with an argument."""


@dataclass(frozen=True)
class Maker:
    """The step that computed a value, without its arrays."""

    op: str
    number: int
    place: Place
    dtype: str
    shape: tuple[int, ...]
    swallowed: float | None = None
    """For a sum of two sound values: the share of elements in which it left the larger one as it was."""
    adds_constant: bool = False
    """Whether it adds a number such as an epsilon, which is meant to be lost beside most elements."""


class Growth(NamedTuple):
    """How much of a value's relative error one line has added, and that line's latest step."""

    error: float
    maker: Maker


@dataclass(frozen=True)
class History:
    """What has happened on the way to a value."""

    error: float = 0.0
    """The largest relative error so far. A huge mask can hide a value's own error until a later step."""
    narrowest: DType | None = None
    """The narrowest of the dtypes in which its error grew."""
    growth: Mapping[str, Growth] = field(default_factory=dict)
    """By line, for the few that added most."""
    origin: int | None = None
    """The number of the step that made its NaN or infinities."""
    marks: Mapping[str, int] = field(default_factory=dict)
    """A check's marks, each with the step that set it. All that is computed from a value inherits them."""

    @classmethod
    def of(cls, values: Sequence["Value"]) -> "History":
        histories = [value.history for value in values]
        if len(histories) == 1:
            return histories[0]
        return cls(
            max((one.error for one in histories), default=0.0),
            _narrowest([one.narrowest for one in histories]),
            dict(sorted((pair for one in histories for pair in one.growth.items()), key=_size)),
            min((one.origin for one in histories if one.origin), default=None),
            dict(sorted((pair for one in histories for pair in one.marks.items()), reverse=True)),
        )

    def then(self, real: Any, error: float = 0.0) -> "History":
        """The history of a result. Its origin is dropped once the result is finite again."""
        holds = self.origin and is_float(real) and not np.isfinite(real).all()
        return replace(self, error=max(self.error, error), origin=self.origin if holds else None)


@dataclass(frozen=True)
class Value:
    real: Any
    shadow: Any = None
    """What float64 gives with the real run's indices and branches, or None if that is `real` itself."""
    history: History = field(default_factory=History)
    error: float = 0.0
    """The relative error of `real`, by norm."""
    maker: Maker | None = None

    @classmethod
    def of(cls, real: Any, shadow: Any, history: History) -> "Value":
        """A result with its error, whose operands have this history."""
        if shadow is None or not is_float(real):
            return cls(real, None, history.then(real))
        error = error_of(real, shadow := np.broadcast_to(widened(shadow), real.shape))
        return cls(real, shadow, history.then(real, error), error)

    @property
    def best(self) -> Any:
        return self.real if self.shadow is None else self.shadow

    def with_history(self, **changes: Any) -> "Value":
        return replace(self, history=replace(self.history, **changes))

    def has(self, mark: str) -> bool:
        return mark in self.history.marks

    def marked(self, mark: str, number: int = 0) -> "Value":
        return self.with_history(marks={mark: number, **self.history.marks})

    def unmarked(self, mark: str) -> "Value":
        return self.with_history(marks={name: at for name, at in self.history.marks.items() if name != mark})

    def credited(self, inherited: float, maker: Maker | None, dtype: DType | None = None) -> "Value":
        """The same value, with its error beyond `inherited` put down to the maker's line and to `dtype`."""
        history, kept = self.history, min(self.error / inherited, 1) if inherited else 1
        growth = {line: Growth(one.error * kept, one.maker) for line, one in history.growth.items()}
        if maker and self.error > inherited:
            added, before = self.error - inherited, growth.get(maker.place.line, Growth(0.0, maker))
            # A product that adds a little does not hide the sum that made most of the line's error.
            keeps_sum = (
                maker.swallowed is None and before.maker.swallowed is not None and added < before.error
            )
            growth[maker.place.line] = Growth(before.error + added, before.maker if keeps_sum else maker)
            history = replace(
                history, narrowest=_narrowest([history.narrowest, dtype or dtype_of(self.real)])
            )
        largest = dict(sorted(growth.items(), key=_size)[-_MOST_SOURCES:])
        return replace(self, history=replace(history, growth=largest), maker=maker)


def is_other_choice(real: Array, wide: Array) -> bool:
    """Whether they are indices or booleans, and float64 has others."""
    return not is_float(real) and bool((real != wide).any())


def _size(pair: tuple[str, Growth]) -> float:
    return pair[1].error


def _narrowest(dtypes: Sequence[DType | None]) -> DType | None:
    return max(filter(None, dtypes), key=lambda dtype: dtype.roundoff, default=None)
