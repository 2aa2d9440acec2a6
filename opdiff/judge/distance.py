"""How far two results are from each other, in jax-op-diff's columns."""

import numpy as np

from opdiff.cases.dtypes import Array, DType

_MEASURES = ("abs_error", "rel_error", "ulp_diff")


def distance(pairs: list[tuple[Array, Array, DType]]) -> dict[str, float]:
    """Over the elements of all outputs that are finite on both sides. Empty if there are none."""
    count = 0
    largest, total = dict.fromkeys(_MEASURES, 0.0), dict.fromkeys(_MEASURES, 0.0)
    norms: list[tuple[float, float]] = []
    for left, right, dtype in pairs:
        finite = np.isfinite(left) & np.isfinite(right)
        count += int(np.count_nonzero(finite))
        apart = np.flatnonzero(finite & (left != right))
        near, far = left[apart] * 1.0, right[apart] * 1.0
        gap, size = np.abs(near - far), np.maximum(np.abs(near), np.abs(far))
        if not dtype.is_inexact:
            gap = np.maximum(gap, 1)  # Neighbouring 64-bit integers are one float64.
        measures = (gap, gap / size, gap / dtype.spacing(size) if dtype.is_inexact else gap)
        for name, values in zip(_MEASURES, measures, strict=True):
            largest[name] = max(largest[name], float(values.max(initial=0)))
            total[name] += float(values.sum())
        norms.append((_norm(gap), _norm(np.abs(left[finite] * 1.0)) if apart.size or len(pairs) > 1 else 1.0))
    if not count:
        return {}
    figures = {f"max_{name}": largest[name] for name in _MEASURES}
    figures |= {f"mean_{name}": total[name] / count for name in _MEASURES}
    gap_norm, size_norm = (_norm(np.array(column)) for column in zip(*norms, strict=True))
    if not gap_norm or 0 < size_norm < np.inf:
        figures["matrix_rel_fro_error"] = gap_norm / size_norm if gap_norm else 0.0
    return figures


def _norm(sizes: Array) -> float:
    """Scaled, because squares of `wide` values overflow."""
    top = float(sizes.max(initial=0))
    return top * float(np.linalg.norm(sizes / top)) if 0 < top < np.inf else top
