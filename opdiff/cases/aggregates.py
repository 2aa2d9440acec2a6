"""Inputs of ops that combine or move elements, where one NaN would decide the whole result."""

import math
from dataclasses import dataclass

import numpy as np

from opdiff.cases import points
from opdiff.cases.case import Dims
from opdiff.cases.dtypes import Array, DType, Kind, join_parts, map_parts
from opdiff.cases.inputs import Slot, Source
from opdiff.cases.stream import Stream
from opdiff.cases.values import REAL, Domain

_FAMILIES = ("normal", "uniform", "wide", "special", "structured")


def planted(base: Array, value: float, slot: Slot, places: int = 4) -> Array:
    """Copies of one draw, each with `value` in one place: last, first, middle, then anywhere."""
    anywhere = slot.stream("places").integers((places,), 0, slot.size)
    where = list(dict.fromkeys([slot.size - 1, 0, slot.size // 2, *anywhere.tolist()]))[:places]
    draws = np.repeat(base.reshape(1, -1), len(where), axis=0)
    draws[np.arange(len(where)), where] = value
    return draws.reshape(len(where), *slot.dims)


def _with_non_finite(base: Array, slot: Slot) -> list[Array]:
    """Draws with one NaN or infinity, as far as the format has them. Only the first operand gets one."""
    dtype = slot.dtype
    values = [(np.nan, 3)] if dtype.has_nan else []
    values += [(np.inf, 1), (-np.inf, 1)] if math.isinf(dtype.overflow) else []
    draws = [planted(base, value, slot, places) for value, places in values]
    return draws if slot.position == 0 else [np.broadcast_to(base, draw.shape) for draw in draws]


def _ties(dtype: DType, dims: Dims, stream: Stream) -> Array:
    """A few small integers, so that most values repeat and sums are exact."""
    low = 0 if dtype.lowest >= 0 else -2
    values = stream.integers(dims, low, low + 5) * 1.0
    return join_parts(values, stream.integers(dims, -2, 3) * 1.0) if dtype.is_complex else values


@dataclass(frozen=True)
class Items(Source):
    """Values that are moved, selected or ordered, and so may have any size."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal", "structured") if slot.dtype.kind is Kind.BOOL else _FAMILIES

    def draw(self, family: str, slot: Slot) -> Array:
        dtype, stream, dims = slot.dtype, slot.stream(family), (1, *slot.dims)
        match family:
            case "uniform":
                return REAL.uniform(dtype, dims, stream)
            case "wide":
                patterns = points.random_patterns(dtype, dims, stream)
                return np.where(np.isnan(patterns), 1, patterns)
            case "special":
                values = points.special_values(dtype)
                numbers = values[~np.isnan(values)]
                # The two ends are the identities of max and min, which a wrong initial value beats.
                ends = np.sort(numbers)[[0, -1], None]
                pools = [values, numbers, values[values == 0], *ends]
                return np.concatenate([stream.pick(pool, dims) for pool in pools if len(pool)])
            case "structured" if dtype.kind is Kind.BOOL:
                uniform = [np.zeros(dims, bool), np.ones(dims, bool)]
                return np.concatenate([*uniform, *(planted(base, not base.all(), slot) for base in uniform)])
            case "structured":
                base, ones = REAL.normal(dtype, dims, stream), np.ones(dims)
                rising = np.sort(base, axis=None).reshape(dims)
                draws = [_ties(dtype, dims, stream), ones, planted(ones, 2, slot, places=1), rising]
                if dtype.is_inexact and dtype.has_nan:
                    draws.append(planted(base, np.nan, slot, places=5))
                return np.concatenate(draws)
        return REAL.normal(dtype, dims, stream)


@dataclass(frozen=True)
class Terms(Source):
    """Values that are summed: finite, and scaled so that the sum stays far from overflow."""

    degree: int = 1
    """How many such values are multiplied into one term: 2 for a dot product or a variance."""
    domain: Domain = REAL

    def families(self, slot: Slot) -> tuple[str, ...]:
        return _FAMILIES if slot.dtype.is_inexact else Items().families(slot)

    def draw(self, family: str, slot: Slot) -> Array:
        dtype, stream, dims = slot.dtype, slot.stream(family), (1, *slot.dims)
        if not dtype.is_inexact:
            return Items().draw(family, slot)
        highest, lowest = self._exponents(slot)
        match family:
            case "uniform":
                return self.domain.uniform(dtype, dims, stream) * 2.0 ** min(highest - 7, 0)
            case "wide":
                signs = np.sign(self.domain.normal(dtype, dims, stream).real)
                phases = REAL.normal(dtype, dims, stream) / 4 if dtype.is_complex else signs
                return np.asarray(phases * stream.binades(dims, lowest, highest))
            case "special":
                base = self.domain.normal(dtype, dims, stream)
                return np.concatenate([*_with_non_finite(base, slot), np.zeros(dims), -np.zeros(dims)])
            case "structured":
                base = self.domain.normal(dtype, dims, stream)
                one_sign = map_parts(np.abs, base)
                if self.domain != REAL:
                    return np.concatenate([one_sign, np.abs(_ties(dtype, dims, stream)) + 1])
                offset = base + 2.0 ** min(highest - 1, dtype.precision // 2)
                return np.concatenate([_cancelling(base, slot), one_sign, offset, _ties(dtype, dims, stream)])
        return self.domain.normal(dtype, dims, stream)

    def _exponents(self, slot: Slot) -> tuple[int, int]:
        """The binades in which terms neither overflow when summed nor are subnormal."""
        room = math.frexp(slot.dtype.largest)[1] - 2 - slot.largest.bit_length() // self.degree
        floor = math.frexp(slot.dtype.smallest_normal)[1] + slot.dtype.precision
        highest = max(room // self.degree, 1)
        return highest, min(floor // self.degree, highest - 3)


def _cancelling(base: Array, slot: Slot) -> Array:
    """Neighbours along the last axis that cancel in the first operand."""
    if not slot.dims or slot.position:
        return base
    values = base.copy()
    pairs = slot.dims[-1] // 2
    values[..., 1 : 2 * pairs : 2] = -values[..., 0 : 2 * pairs : 2]
    return values


@dataclass(frozen=True)
class Factors(Source):
    """Values that are multiplied: near enough to 1 that no partial product leaves the normal range."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal", "special", "structured") if slot.dtype.is_inexact else Items().families(slot)

    def draw(self, family: str, slot: Slot) -> Array:
        dtype, stream, dims = slot.dtype, slot.stream(family), (1, *slot.dims)
        if not dtype.is_inexact:
            # Odd factors, since 64 even ones make any integer product zero.
            values = dtype.round(Items().draw(family, slot))
            return values if family == "special" or not dtype.is_integer else values | 1
        binades = min(math.frexp(dtype.largest)[1], -math.frexp(dtype.smallest_normal)[1], 64)
        longest = max(slot.dims, default=1)
        spread = min(0.4, binades / (2 * max(longest, 1)), binades / (16 * math.sqrt(max(slot.size, 1))))
        base = stream.signs(dims) * (1 + spread * REAL.uniform(dtype, dims, stream) / min(100, dtype.largest))
        match family:
            case "special":
                return np.concatenate([*_with_non_finite(base, slot), planted(base, 0.0, slot, places=2)])
            case "structured":
                return np.concatenate([stream.signs(dims), planted(np.ones(dims), 2.0, slot)])
        return np.asarray(base)


@dataclass(frozen=True)
class Indices(Source):
    """Positions in an axis of `length`. They repeat and leave the axis only in `structured`."""

    length: int
    may_repeat: bool = True
    may_stray: bool = True

    def families(self, slot: Slot) -> tuple[str, ...]:
        return ("normal", "structured")

    def draw(self, family: str, slot: Slot) -> Array:
        stream, dims = slot.stream(family), (1, *slot.dims)
        distinct = np.resize(stream.permutation(max(self.length, 1)), dims)
        draws = [distinct]
        if family == "structured" and self.may_repeat:
            draws += [stream.integers(dims, 0, min(self.length, 3)), np.full(dims, max(self.length - 1, 0))]
        if family == "structured" and self.may_stray:
            strays = [-1, self.length, -self.length - 1, self.length + 7, 2**31 - 1, -(2**31)]
            # Cut to 32 bits, this one would be in range.
            strays += [2**32 + 1] if slot.dtype.bits == 64 else []
            draws += [planted(distinct, stray, slot, places=1) for stray in strays]
        return np.concatenate(draws)
