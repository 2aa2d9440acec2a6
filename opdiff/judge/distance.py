"""How far two results are from each other, in jax-op-diff's columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array, DType

# The many temporaries of such a block stay in the CPU's cache.
_BLOCK = 1 << 14
_MEASURES = ("abs_error", "rel_error", "ulp_diff")


class Gap(NamedTuple):
    """Of one block of elements, those that are finite on both sides."""

    elements: int
    size_norm: float
    norm: float = 0.0
    largest: Sequence[float] = (0.0,) * len(_MEASURES)
    total: Sequence[float] = (0.0,) * len(_MEASURES)


def gaps_between(pairs: Iterable[tuple[Array, Array, DType]]) -> Iterator[Gap]:
    """The arrays are widened and flat."""
    for left, right, dtype in pairs:
        for start in range(0, len(left), _BLOCK):
            yield _gap(left[start : start + _BLOCK], right[start : start + _BLOCK], dtype)


def _gap(left: Array, right: Array, dtype: DType) -> Gap:
    finite = np.isfinite(left) & np.isfinite(right)
    if not finite.all():
        left, right = left[finite], right[finite]
    size_norm, apart = _norm(np.abs(left * 1.0)), np.flatnonzero(left != right)
    if not apart.size:
        return Gap(len(left), size_norm)
    near, far = left[apart] * 1.0, right[apart] * 1.0
    gap, size = np.abs(near - far), np.maximum(np.abs(near), np.abs(far))
    if not dtype.is_inexact:
        gap = np.maximum(gap, 1)  # Neighbouring 64-bit integers are one float64.
    measures = (gap, gap / size, gap / dtype.spacing(size) if dtype.is_inexact else gap)
    largest, total = ([float(fold(one)) for one in measures] for fold in (np.max, np.sum))
    return Gap(len(left), size_norm, _norm(gap), largest, total)


def distance(gaps: Sequence[Gap]) -> dict[str, float]:
    """Empty if no element is finite on both sides."""
    if not (count := sum(gap.elements for gap in gaps)):
        return {}
    figures = {}
    for at, name in enumerate(_MEASURES):
        figures[f"max_{name}"] = max(0.0, *(gap.largest[at] for gap in gaps))
        figures[f"mean_{name}"] = sum(gap.total[at] for gap in gaps) / count
    if not (norm := _norm(np.array([gap.norm for gap in gaps]))):
        figures["matrix_rel_fro_error"] = 0.0
    elif 0 < (size_norm := _norm(np.array([gap.size_norm for gap in gaps]))) < np.inf:
        figures["matrix_rel_fro_error"] = norm / size_norm
    return figures


def _norm(sizes: Array) -> float:
    """Scaled, because squares of `wide` values overflow."""
    top = float(sizes.max(initial=0))
    return top * float(np.sqrt(np.square(sizes / top).sum())) if 0 < top < np.inf else top
