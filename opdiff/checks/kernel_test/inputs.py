"""Hard inputs made from example arrays."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from opdiff.cases.dtypes import Array, DType

EXAMPLE = "the example"
# A value below this, such as -1e9 or the lowest float, stands for minus infinity.
MASKED = -(2.0**29)
TINY = (2.0**-4, 2.0**-10, 2.0**-20)
LARGE = (2.0**4, 2.0**8)
OFFSETS = (2.0**4, 2.0**7, 2.0**12)
# More arrays than this take their turns in groups, so that a model's parameters do not take minutes.
MOST_TURNS = 6
# Along an axis this long, one term is too small a part of a sum to show in 16 bits.
LONG_AXIS = 32
# In a band this long one term shows in 16 bits, if the terms cancel and if they have one sign.
BAND, BAND_OF_ONE_SIGN = 256, 32
# Each band is a trial, so large arrays get fewer and longer ones.
FEWEST_BANDS, ELEMENTS_IN_ALL_BANDS = 16, 2**24
# Its exponential outweighs those of thousands of plain values.
PEAK = 12.0


@dataclass(frozen=True)
class Trial:
    """One value for each float array.

    `growth` is the product of their sizes, over that of the plain values. It is 0 where some are tiny.
    """

    family: str
    values: list[Array]
    growth: float
    is_whole: bool = False
    """The values are small integers, whose sums and products are exact in any format."""
    is_sparse: bool = False
    """A few values outweigh the rest, whose results an algorithm such as an FFT may rightly lose."""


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

    def offset_below(self, size: float) -> Array:
        """Below zero, unless the example is all positive."""
        return self._placed(self._unit * self._plain_size + (self._sign or -1) * self._capped(size))

    def tied(self, count: int) -> Array:
        levels = self._rng.choice(self.plain[~self._kept], count)
        return self._placed(self._rng.choice(levels, self.example.shape))

    def whole(self) -> Array:
        return self._placed(np.sign(self._drawn()) * self._rng.choice([1, 1, 1, 2], self.example.shape))

    def long_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.example.shape) if length >= LONG_AXIS]

    def ends(self, axis: int) -> Array:
        """The first and the last place of each line along an axis, and two others."""
        places = self._places(axis)
        others = self._rng.integers(places.shape[axis], size=(2, *places.take([0], axis).shape))
        return np.asarray((places == 0) | (places == places.shape[axis] - 1) | (places == others).any(0))

    def bands(self, axis: int, most: int) -> Iterator[Array]:
        """Parts that together cover an axis. There are none if it is no longer than one band."""
        length = self.example.shape[axis]
        band = (BAND_OF_ONE_SIGN if self._sign else BAND) * (1 if self.dtype.bits == 16 else BAND)
        count = min(math.ceil(length / band), most)
        return (self._places(axis) * count // length == at for at in range(count if count > 1 else 0))

    def only_at(self, places: Array) -> Array:
        """The others are tiny and not 0, which may be outside the domain."""
        drawn = self._drawn()
        sized = np.copysign(self._rng.uniform(0.5, 1.5, drawn.shape), drawn) * self._plain_size
        return np.where(places, self._placed(sized), self.tiny(TINY[-1]))

    def peaked_at(self, places: Array) -> Array:
        peaks = (self._sign or 1) * min(PEAK, self._capped(2 * PEAK)) + self._rng.uniform(-1, 1, places.shape)
        return np.where(places, self._placed(peaks), self.plain)

    def _places(self, axis: int) -> Array:
        shape = self.example.shape
        return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)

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

    yield trial(EXAMPLE, [source.example for source in sources])
    yield trial("random values", [source.random() for source in sources])
    varying = [at for at, source in enumerate(sources) if source.varies]
    groups = [varying[start::MOST_TURNS] for start in range(min(len(varying), MOST_TURNS))]
    for group in [*groups, varying] if len(groups) > 1 else groups:
        where = ", ".join(names[at] for at in group) if group is not varying else "all arguments"
        for family, make, amount in _families(len(group)):
            values = [make(one, amount) if at in group else one.plain for at, one in enumerate(sources)]
            label = f"{family} in {where}"
            yield Trial(label, values, 0) if make is Source.tiny else trial(label, values)


def trials_of_terms(sources: Sequence[Source], names: Sequence[str]) -> Iterator[Trial]:
    """Inputs on which one term or tile of a long sum decides the result."""
    yield Trial("small integers", [source.whole() for source in sources], 1, is_whole=True)
    axes = [(at, axis) for at, source in enumerate(sources) if source.varies for axis in source.long_axes()]
    axes.sort(key=lambda pair: -sources[pair[0]].example.shape[pair[1]])
    for at, axis in axes[:MOST_TURNS]:
        source, where = sources[at], f"along axis {axis} of {names[at]}"
        most = max(ELEMENTS_IN_ALL_BANDS // sum(one.example.size for one in sources), FEWEST_BANDS)
        ends = [
            (f"sparse values {where}", source.only_at(source.ends(axis)), 0),
            (f"a few peaks {where}", source.peaked_at(source.ends(axis)), PEAK),
        ]
        bands = ((f"one band of values {where}", source.only_at(one), 0) for one in source.bands(axis, most))
        for family, values, growth in chain(ends, bands):
            yield Trial(
                family, [values if one is source else one.plain for one in sources], growth, is_sparse=True
            )


def _families(arrays: int) -> Iterator[tuple[str, Callable[..., Array], float]]:
    """Arrays that change together share the factor, so that their product stays in range."""
    yield from (("tiny values", Source.tiny, size ** min(1, 2 / arrays)) for size in TINY)
    yield from (("large values", Source.large, size ** (1 / arrays)) for size in LARGE)
    yield from (("offset values", Source.offset, size ** (1 / arrays)) for size in OFFSETS)
    yield "offset values", Source.offset_below, OFFSETS[-1] ** (1 / arrays)
    yield "tied values", Source.tied, 4
    if arrays == 1:
        yield "equal values", Source.tied, 1
