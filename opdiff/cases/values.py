"""Inputs of elementwise ops, where each element is a test of its own."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from opdiff.cases import points
from opdiff.cases.case import Dims
from opdiff.cases.dtypes import Array, DType, Kind, join_parts
from opdiff.cases.inputs import FAMILIES, Slot, Source
from opdiff.cases.stream import Stream

Edges = tuple[float, ...] | Callable[[DType], Iterable[float]]

_SAMPLES = 8192
_MOST_SAMPLE_DRAWS = 16
_MOST_CROSSED_DRAWS = 128
_MOST_SHUFFLED_ROWS = 1 << 18
_UNIFORM_REACH = 100.0


@dataclass(frozen=True)
class Domain:
    """Where `normal` and `uniform` values fall. The other families also probe outside it."""

    low: float = -math.inf
    high: float = math.inf

    def normal(self, dtype: DType, dims: Dims, stream: Stream) -> Array:
        if dtype.is_complex:
            return join_parts(stream.normal(dims), stream.normal(dims))
        values = stream.normal(dims)
        if dtype.kind is Kind.BOOL:
            return values > 0
        if dtype.is_integer:
            values = values * min(dtype.largest / 3, 10)
        low, high = max(self.low, 0 if dtype.lowest >= 0 else -math.inf), self.high
        if math.isinf(low):
            values = values if math.isinf(high) else high - np.abs(values)
        elif math.isinf(high):
            values = low + np.abs(values)
        else:
            values = (low + high) / 2 + (high - low) / 2 * values / np.sqrt(1 + values * values)
        return np.clip(values, dtype.lowest, dtype.largest)

    def uniform(self, dtype: DType, dims: Dims, stream: Stream) -> Array:
        if dtype.is_complex:
            return join_parts(*(REAL.uniform(dtype.real, dims, stream) for _ in range(2)))
        low = max(self.low, -_UNIFORM_REACH, dtype.lowest)
        return stream.uniform(dims, low, min(self.high, _UNIFORM_REACH, dtype.largest))


REAL = Domain()
POSITIVE = Domain(low=0.0)
UNIT = Domain(-1.0, 1.0)


@dataclass(frozen=True)
class Values(Source):
    domain: Domain = REAL
    edges: Edges = ()
    """Roots, poles, kinks and overflow thresholds, or a function that gives them for a real dtype."""

    def families(self, slot: Slot) -> tuple[str, ...]:
        if slot.dtype.kind is Kind.BOOL:
            return ("normal", "special")
        patterns = 2 ** (slot.dtype.bits * slot.peers)
        fits = slot.size == slot.largest and patterns <= min(2**16, slot.size * _MOST_CROSSED_DRAWS)
        return tuple(family for family in FAMILIES if family != "exhaustive" or fits)

    def draw(self, family: str, slot: Slot) -> Array:
        dtype, stream = slot.dtype, slot.stream(family)
        dims = (min(math.ceil(_SAMPLES / max(slot.largest, 1)), _MOST_SAMPLE_DRAWS), *slot.dims)
        match family:
            case "uniform":
                return self.domain.uniform(dtype, dims, stream)
            case "wide":
                return _of_any_size(dtype, dims, stream)
            case "special":
                few = slot.peers > (1 if dtype.is_complex else 2) or (
                    dtype.is_complex and slot.size < slot.largest
                )
                return _crossed(points.special_values(dtype, few), slot)
            case "exhaustive":
                return _crossed(points.every_value(dtype), slot)
            case "edges":
                return self._near_edges(dims, slot, stream)
            case "structured":
                return _related(dims, slot, stream)
        return self.domain.normal(dtype, (1, *slot.dims), stream)

    def as_for(self, family: str) -> Source:
        return self if family == "edges" else replace(self, edges=())

    def edge_values(self, dtype: DType) -> tuple[float, ...]:
        return (0.0, 1.0, -1.0, *(self.edges(dtype.real) if callable(self.edges) else self.edges))

    def _near_edges(self, dims: Dims, slot: Slot, stream: Stream) -> Array:
        pool = points.around(dict.fromkeys(self.edge_values(slot.dtype)), slot.dtype.real, stream)
        draws = min(max(dims[0], math.ceil(len(pool) / slot.largest)), _MOST_SAMPLE_DRAWS)
        dims = (draws, *slot.dims)
        near = np.resize(pool[stream.permutation(len(pool))], dims)
        if not slot.dtype.is_complex:
            return near
        # Branch cuts lie on the axes, so a third of the values do too, on both sides.
        others = [0.0 * stream.signs(dims), stream.pick(pool, dims), stream.normal(dims)]
        other = np.choose(stream.integers(dims, 0, len(others)), others)
        swap = stream.signs(dims) > 0
        return join_parts(np.where(swap, other, near), np.where(swap, near, other))


def _of_any_size(dtype: DType, dims: Dims, stream: Stream) -> Array:
    """Random bit patterns. Where those are nearly all huge or tiny, every other value is of a middle size."""
    patterns = points.random_patterns(dtype, dims, stream)
    if not (dtype.is_complex or dtype.name == "float64"):
        return patterns
    middle = stream.signs(dims) * stream.binades(dims, -dtype.precision, dtype.precision)
    if dtype.is_complex:
        # Parts of one size, since a part that is far smaller than the other hardly matters.
        size = np.where(stream.signs(dims) > 0, middle, patterns.real)
        middle = join_parts(size, size * stream.normal(dims))
    return np.where(stream.signs(dims) > 0, patterns, middle)


def _crossed(values: Array, slot: Slot) -> Array:
    """This operand's column of the table of all combinations of `values` among its peers."""
    if slot.size < slot.largest:
        # A broadcast operand meets all of the other's values in each draw.
        draws = min(math.ceil(len(values) / slot.size), _MOST_CROSSED_DRAWS)
        return np.resize(values, (draws, *slot.dims))
    rows = len(values) ** slot.peers
    draws = min(math.ceil(rows / slot.size), _MOST_CROSSED_DRAWS)
    if rows > _MOST_SHUFFLED_ROWS:
        return slot.stream("crossed").pick(values, (draws, *slot.dims))
    # Shuffled, so that a table that does not fit is sampled evenly.
    row = np.resize(slot.shared_stream("crossed").permutation(rows), (draws, *slot.dims))
    return np.asarray(values[row // len(values) ** slot.rank % len(values)])


def _related(dims: Dims, slot: Slot, stream: Stream) -> Array:
    """Round numbers, and later operands that equal, cancel or nearly equal the first."""
    dtype, shared = slot.dtype, slot.shared_stream("related")
    first = points.round_numbers(dtype, dims, shared)
    if slot.peers > 1 and dtype.is_inexact:
        first = np.where(shared.signs(dims) > 0, first, REAL.uniform(dtype, dims, shared))
    first = dtype.round(first)
    if slot.rank == 0:
        return first
    neighbour = first + (dtype.spacing(first.real) if dtype.is_inexact else 1)
    kinds = [first, -first, neighbour, dtype.round(points.round_numbers(dtype, dims, stream))]
    return np.asarray(np.choose(stream.integers(dims, 0, len(kinds)), kinds))
