"""Hard inputs made from example arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases.dtypes import Array, DType

# A value below this, such as -1e9 or the lowest float, stands for minus infinity.
MASKED = -(2.0**29)
TINY = (2.0**-4, 2.0**-10, 2.0**-20)
LARGE = (2.0**4, 2.0**8)
OFFSETS = (2.0**4, 2.0**7, 2.0**12)
# More arrays than this take their turns in groups, so that a model's parameters do not take minutes.
MOST_TURNS = 6


@dataclass(frozen=True)
class Trial:
    """One value for each float array.

    `growth` is the product of their sizes, over that of the plain values. It is 0 where some are tiny.
    """

    family: str
    values: list[Array]
    growth: float


def rms(values: Array) -> float:
    """The root mean square, or 0 for no values."""
    sizes = np.abs(values)
    largest = float(sizes.max(initial=0))
    return largest * math.sqrt(np.mean(np.square(sizes / largest))) if 0 < largest < math.inf else largest


def is_ordinary(values: Array) -> Array:
    """Finite, and not a mask."""
    return np.asarray(np.isfinite(values) & (values.real > MASKED))


def size_of(values: Array) -> float:
    """The root mean square of the values that are not masks."""
    return rms(values[is_ordinary(values)])


class Source:
    """The values that one array may take: its example's sign, zeros and masks stay.

    `plain` is the example, scaled down to size 1 if it is larger. The hard values are made from that.
    """

    def __init__(self, example: Array, dtype: DType, rng: np.random.Generator) -> None:
        self.dtype, self._rng = dtype, rng
        masked = np.isfinite(example) & (example <= MASKED)
        self.example = dtype.round(np.where(masked, np.maximum(example, dtype.lowest), example))
        self._kept = masked | ~np.isfinite(self.example)
        free = self.example[~self._kept]
        distinct = np.unique(free)
        if free.size > 2 and (distinct == 0).any() and distinct.size + self._kept.any() == 2:
            # Zero and one other value: a mask, or one-hot labels.
            self._kept = np.ones(example.shape, bool)
        elif free.any():
            self._kept = self._kept | (self.example == 0)
        self.varies = not self._kept.all()
        self._sign = int((free > 0).any()) - int((free < 0).any())
        size = self.size(self.example)
        self._plain_size = min(size, 1.0) or 1.0
        # Scaling the example keeps its structure, such as symmetry. A constant one has none to keep.
        self._unit = (
            np.where(self._kept, 0, self.example) / size if distinct.size > 1 and size else self._drawn()
        )
        self.plain = self._placed(self._unit * self._plain_size)

    def size(self, values: Array) -> float:
        return rms(values[~self._kept])

    def growth(self, values: Array) -> float:
        return max(1.0, self.size(values) / self._plain_size)

    def random(self) -> Array:
        return self._placed(self._drawn() * self._plain_size)

    def tiny(self, size: float) -> Array:
        # Squares stay normal numbers.
        size = max(size * self._plain_size, math.sqrt(self.dtype.smallest_normal))
        return self._placed(self._unit * size * self._jitter())

    def large(self, size: float) -> Array:
        return self._placed(self._unit * self._capped(size))

    def offset(self, size: float) -> Array:
        return self._placed(self._unit * self._plain_size + (self._sign or 1) * self._capped(size))

    def tied(self, count: int) -> Array:
        levels = self._rng.choice(self.plain[~self._kept], count)
        return self._placed(self._rng.choice(levels, self.example.shape))

    def _capped(self, size: float) -> float:
        """A sum of a few hundred squares still fits the dtype."""
        return min(size, math.sqrt(self.dtype.largest) / 32) * self._jitter()

    def _jitter(self) -> float:
        """A power of two would change no significand."""
        return float(2 ** self._rng.uniform(-0.5, 0.5))

    def _drawn(self) -> Array:
        values = np.asarray(self._rng.standard_normal(self.example.shape))
        return self._sign * np.abs(values) if self._sign else values

    def _placed(self, values: Array) -> Array:
        # Devices differ in whether they flush subnormals, and a zero may be outside the domain.
        normal = np.copysign(np.maximum(np.abs(values), self.dtype.smallest_normal), values)
        return np.where(self._kept, self.example, self.dtype.round(normal))


def trials(sources: Sequence[Source], names: Sequence[str]) -> Iterator[Trial]:
    """The example, and then each hard family in each array alone and in all together."""

    def trial(family: str, values: list[Array]) -> Trial:
        return Trial(family, values, math.prod(map(Source.growth, sources, values)))

    yield trial("the example", [source.example for source in sources])
    yield trial("random values", [source.random() for source in sources])
    varying = [at for at, source in enumerate(sources) if source.varies]
    groups = [varying[start::MOST_TURNS] for start in range(min(len(varying), MOST_TURNS))]
    for group in [*groups, varying] if len(groups) > 1 else groups:
        where = ", ".join(names[at] for at in group) if group is not varying else "all arguments"
        for family, make, amount in _families(len(group)):
            values = [make(one, amount) if at in group else one.plain for at, one in enumerate(sources)]
            label = f"{family} in {where}"
            yield Trial(label, values, 0) if make is Source.tiny else trial(label, values)


def _families(arrays: int) -> Iterator[tuple[str, Callable[..., Array], float]]:
    """Arrays that change together share the factor, so that their product stays in range."""
    yield from (("tiny values", Source.tiny, size ** min(1, 2 / arrays)) for size in TINY)
    yield from (("large values", Source.large, size ** (1 / arrays)) for size in LARGE)
    yield from (("offset values", Source.offset, size ** (1 / arrays)) for size in OFFSETS)
    yield "tied values", Source.tied, 4
    if arrays == 1:
        yield "equal values", Source.tied, 1
