"""How far two results are from each other, in jax-op-diff's columns."""

from collections.abc import Iterator

import numpy as np

from opdiff.cases.dtypes import Array, DType

_BLOCK = 1 << 14
_MEASURES = ("abs_error", "rel_error", "ulp_diff")


def distance(pairs: list[tuple[Array, Array, DType]]) -> dict[str, float]:
    """Over the elements of all outputs that are finite on both sides. Empty if there are none."""
    count = 0
    largest, total = dict.fromkeys(_MEASURES, 0.0), dict.fromkeys(_MEASURES, 0.0)
    gap_norms, finite_parts = [], []
    for left, right, dtype in _blocks(pairs):
        finite = np.isfinite(left) & np.isfinite(right)
        if not finite.all():
            left, right = left[finite], right[finite]
        count += len(left)
        finite_parts.append(left)
        apart = np.flatnonzero(left != right)
        if not apart.size:
            continue
        near, far = left[apart] * 1.0, right[apart] * 1.0
        gap, size = np.abs(near - far), np.maximum(np.abs(near), np.abs(far))
        if not dtype.is_inexact:
            gap = np.maximum(gap, 1)  # Neighbouring 64-bit integers are one float64.
        measures = (gap, gap / size, gap / dtype.spacing(size) if dtype.is_inexact else gap)
        for name, values in zip(_MEASURES, measures, strict=True):
            largest[name] = max(largest[name], float(values.max()))
            total[name] += float(values.sum())
        gap_norms.append(_norm(gap))
    if not count:
        return {}
    figures = {f"max_{name}": largest[name] for name in _MEASURES}
    figures |= {f"mean_{name}": total[name] / count for name in _MEASURES}
    if not gap_norms:
        return {**figures, "matrix_rel_fro_error": 0.0}
    size_norm = _norm(np.array([_norm(np.abs(part * 1.0)) for part in finite_parts]))
    if 0 < size_norm < np.inf:
        figures["matrix_rel_fro_error"] = _norm(np.array(gap_norms)) / size_norm
    return figures


def _blocks(pairs: list[tuple[Array, Array, DType]]) -> Iterator[tuple[Array, Array, DType]]:
    """Pieces whose many temporaries stay in the CPU's cache."""
    for left, right, dtype in pairs:
        for start in range(0, len(left), _BLOCK):
            yield left[start : start + _BLOCK], right[start : start + _BLOCK], dtype


def _norm(sizes: Array) -> float:
    """Scaled, because squares of `wide` values overflow."""
    top = float(sizes.max(initial=0))
    return top * float(np.sqrt(np.square(sizes / top).sum())) if 0 < top < np.inf else top
