"""Lists of hard values in a format, from which the sources fill their arrays."""

import math
from collections.abc import Iterable

import numpy as np

from opdiff.cases.case import Dims
from opdiff.cases.dtypes import Array, DType, Kind, join_parts, widen
from opdiff.cases.stream import Stream

_NEIGHBOURS = 24
_PER_DISTANCE = 12


def _distinct(values: Array, dtype: DType) -> Array:
    """The different values that the format makes of these, in their order."""
    narrow = dtype.narrow(values)
    _, first = np.unique(narrow.view(f"u{narrow.itemsize}"), return_index=True)
    return widen(narrow[np.sort(first)])


def special_values(dtype: DType, few: bool = False) -> Array:
    """Zeros, infinities, NaN, subnormals, extremes and small numbers. `few` keeps a cross of many small."""
    if dtype.kind is Kind.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        values = [0, 1, -1, dtype.largest, dtype.lowest, 2, 7]
        if not few:
            values += [-2, 3, -7, dtype.largest - 1, dtype.lowest + 1, dtype.largest // 2 + 1]
            values += [dtype.bits - 1, dtype.bits, dtype.bits + 1, 32, 64]
        return _distinct(np.array([value % 2**64 for value in values], np.uint64), dtype)
    if dtype.is_complex:
        parts = _distinct(np.array([0.0, -0.0, 1, -2, np.inf, -np.inf, np.nan]), dtype.real)
        parts = parts if few else special_values(dtype.real)
        return join_parts(parts[:, None], parts[None, :]).ravel()
    sizes = [0.0, 1.0, np.inf, dtype.largest, dtype.smallest]
    if not few:
        sizes += [0.5, 2.0, 3.0, dtype.smallest_normal, dtype.smallest_normal - dtype.smallest]
        sizes += [1 + 2 * dtype.roundoff, 1 - dtype.roundoff]
    return _distinct(np.array([*(sign * size for size in sizes for sign in (1, -1)), np.nan]), dtype)


def every_value(dtype: DType) -> Array:
    return dtype.from_bits(np.arange(2**dtype.bits))


def random_patterns(dtype: DType, dims: Dims, stream: Stream) -> Array:
    if dtype.is_complex:
        return join_parts(*(random_patterns(dtype.real, dims, stream) for _ in range(2)))
    return dtype.from_bits(stream.bits(dims))


def around(edges: Iterable[float], dtype: DType, stream: Stream) -> Array:
    """Each edge, its nearest neighbours, and values at every distance from one ULP to the edge's own size."""
    steps = np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
    if not dtype.is_inexact:
        inside = [int(edge) for edge in edges if dtype.lowest <= edge <= dtype.largest] or [0]
        near = [(edge + int(step)) % 2**64 for edge in inside for step in steps]
        return _distinct(np.array(near, np.uint64), dtype)
    pools = [np.zeros(1)]
    for edge in edges:
        if abs(edge) > dtype.largest:
            continue
        centre = dtype.round(np.array(float(edge)))
        pools.append(centre + steps * dtype.spacing(centre))
        if edge == 0:
            exponents = np.linspace(math.frexp(dtype.smallest)[1], 0, 2 * dtype.precision).astype(int)
        else:
            exponents = math.frexp(edge)[1] - 1 - np.arange(dtype.precision)
        dims = (len(exponents), _PER_DISTANCE)
        distances = np.ldexp(stream.uniform(dims, 0.5, 1.0), exponents[:, None])
        pools += [(edge + distances).ravel(), (edge - distances).ravel()]
    return _distinct(np.concatenate(pools), dtype)


def round_numbers(dtype: DType, dims: Dims, stream: Stream) -> Array:
    """Integers, halves and powers of two, where results are exact or tie."""
    if dtype.is_complex:
        return join_parts(*(round_numbers(dtype.real, dims, stream) for _ in range(2)))
    if not dtype.is_inexact:
        powers = np.uint64(1) << stream.integers(dims, 0, dtype.bits).astype(np.uint64)
        return np.asarray(powers - stream.integers(dims, 0, 2).astype(np.uint64))
    reach = int(min(128, dtype.largest))
    lowest_power, highest_power = math.frexp(dtype.smallest_normal)[1] - 1, math.frexp(dtype.largest)[1]
    kinds = [
        stream.integers(dims, -reach, reach + 1) * 1.0,
        stream.integers(dims, -reach, reach) + 0.5,
        np.ldexp(stream.signs(dims), stream.integers(dims, lowest_power, highest_power)),
        stream.signs(dims) * (2.0 ** (dtype.precision - 1) + stream.integers(dims, -8, 8) / 2),
    ]
    return np.asarray(np.choose(stream.integers(dims, 0, len(kinds)), kinds))
