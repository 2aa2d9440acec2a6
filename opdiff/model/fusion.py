"""Whether two runs of a whole model end in other outputs."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, dtype_of, widen
from opdiff.cases.memory import in_pieces, largest
from opdiff.judge.output import differing
from opdiff.judge.verdict import Blame, Cause, Fault
from opdiff.model.formula import error_of, is_noise, relative_error, shown_at
from opdiff.settings import Tolerance


def largest_error(outputs: Sequence[Array], references: Sequence[Array]) -> float:
    return max((error_of(*pair) for pair in zip(outputs, references, strict=True)), default=0.0)


def _gaps(left: Array, right: Array) -> Array:
    """Zero only for equal values or two NaNs, and infinite where one side alone is not finite."""
    left, right = widen(left), widen(right)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(left * 1.0 - right), nan=np.inf, posinf=np.inf)
    # Neighbouring 64-bit integers are one float64.
    return np.where(differing(left, right) & (left != right), np.where(gaps == 0, 1, gaps), 0)


def outputs_apart(
    ours: Sequence[Array], theirs: Sequence[Array], shadows: Sequence[Array], tolerance: Tolerance, what: str
) -> Fault | None:
    """By norm, past float32's tolerance. In 16 bits that is nearly any change."""
    faults = []
    for at, (left, right, shadow) in enumerate(zip(ours, theirs, shadows, strict=True)):
        dtype = dtype_of(left)
        apart = sum(np.count_nonzero(_gaps(*pieces)) for pieces in in_pieces(left, right))
        if not apart or (is_noise(right, shadow, dtype) and np.isfinite(left).all()):
            continue
        (gap, place), norm = largest(_gaps, left, right), relative_error(left, right)
        unit = 2 * DTYPES["float64" if dtype.real.bits == 64 else "float32"].roundoff
        excess = norm / (tolerance.ulp32 * unit) if dtype.is_inexact and np.isfinite(gap) else np.inf
        if excess > 1:
            values = [shown_at(array, place) for array in (left, right, shadow)]
            cause = Cause.ACCURACY if np.isfinite(excess) else Cause.NAN if "nan" in values[:2] else Cause.INF
            detail = f"{what}: {apart / left.size:.0%} of output {at} differs, by {norm:.2g} of its norm"
            size = excess if np.isfinite(excess) else None
            fault = Fault(
                cause if dtype.is_inexact else Cause.VALUE,
                Blame.UNKNOWN,
                int(apart),
                size,
                subject_value=values[0],
                baseline_value=values[1],
                true_value=values[2],
                detail=detail,
            )
            faults.append((excess, fault))
    return max(faults, key=lambda pair: pair[0])[1] if faults else None
