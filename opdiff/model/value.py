"""A value of a model: its real bits, its shadow in float64, and where its error comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import DType, dtype_of
from opdiff.model.jaxprs import is_inexact
from opdiff.model.place import Place

_MOST_SOURCES = 4


@dataclass(frozen=True)
class Maker:
    """The equation that computed a value, without its arrays."""

    primitive: str
    number: int
    place: Place
    dtype: str
    shape: tuple[int, ...]
    swallowed: float | None = None
    """For a sum of two sound values: the share of elements in which it left the larger one as it was."""
    adds_constant: bool = False
    """Such as an epsilon, which is meant to be lost beside most elements."""


class Growth(NamedTuple):
    """How much of a value's relative error one line has added, and that line's latest equation."""

    error: float
    maker: Maker


@dataclass(frozen=True)
class History:
    """What has happened on the way to a value."""

    error: float = 0.0
    """The largest relative error so far. A huge mask can hide a value's own error until a later step."""
    is_victim: bool = False
    """It depends on an equation that already has a fault."""
    origin: int | None = None
    """The number of the equation that made its NaN or infinities, or `FROM_INPUT`."""
    departure: int | None = None
    """In a replay, the number of the first equation on its way since a value that the dump has."""
    narrowest: DType | None = None
    """Of the dtypes in which its error grew."""
    growth: Mapping[str, Growth] = field(default_factory=dict)
    """By line, for the few that added most."""
    is_log_masked: bool = False
    """It depends on the logarithm of a mask, whose -inf is harmless for as long as it keeps its sign."""
    varies: bool = False
    """In a check of derivatives: it has a derivative with respect to the arguments."""

    @classmethod
    def of(cls, values: Sequence["Value"]) -> "History":
        histories = [value.history for value in values]
        growth = sorted((pair for one in histories for pair in one.growth.items()), key=_size)
        return cls(
            max((one.error for one in histories), default=0.0),
            any(one.is_victim for one in histories),
            min((one.origin for one in histories if one.origin), default=None),
            min((one.departure for one in histories if one.departure), default=None),
            _narrowest([one.narrowest for one in histories]),
            dict(growth),
            any(one.is_log_masked for one in histories),
            any(one.varies for one in histories),
        )

    def then(self, real: Any, error: float = 0.0) -> "History":
        """The history of a result. Its origin is dropped once the result is finite again."""
        holds = self.origin and is_inexact(real) and not np.isfinite(real).all()
        return replace(self, error=max(self.error, error), origin=self.origin if holds else None)


FROM_INPUT = -1


@dataclass(frozen=True)
class Value:
    real: Any
    shadow: Any = None
    """What float64 gives, or None if that is `real` itself."""
    history: History = field(default_factory=History)
    error: float = 0.0
    """Relative, by norm."""
    maker: Maker | None = None

    @property
    def best(self) -> Any:
        return self.real if self.shadow is None else self.shadow

    def credited(self, inherited: float, maker: Maker | None) -> "Value":
        """With the error that it has beyond `inherited` put down to the maker's line."""
        history, kept = self.history, min(self.error / inherited, 1) if inherited else 1
        growth = {line: Growth(one.error * kept, one.maker) for line, one in history.growth.items()}
        if maker and self.error > inherited:
            before = growth[maker.place.line].error if maker.place.line in growth else 0
            growth[maker.place.line] = Growth(before + self.error - inherited, maker)
            history = replace(history, narrowest=_narrowest([history.narrowest, dtype_of(self.real)]))
        largest = dict(sorted(growth.items(), key=_size)[-_MOST_SOURCES:])
        return replace(self, history=replace(history, growth=largest), maker=maker)


def _size(pair: tuple[str, Growth]) -> float:
    return pair[1].error


def _narrowest(dtypes: Sequence[DType | None]) -> DType | None:
    return max(filter(None, dtypes), key=lambda dtype: dtype.roundoff, default=None)
