"""Whether two runs of a whole model end in other outputs."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, dtype_of, widen
from opdiff.judge.oracle import show
from opdiff.judge.output import differing
from opdiff.judge.verdict import Blame, Cause, Fault
from opdiff.model.formula import error_of, is_noise, relative_error
from opdiff.settings import Tolerance


def largest_error(outputs: Sequence[Array], references: Sequence[Array]) -> float:
    return max((error_of(*pair) for pair in zip(outputs, references, strict=True)), default=0.0)


def outputs_apart(
    ours: Sequence[Array], theirs: Sequence[Array], shadows: Sequence[Array], tolerance: Tolerance, what: str
) -> Fault | None:
    """By norm, past float32's tolerance. In 16 bits that is nearly any change."""
    faults = []
    for at, (left, right, shadow) in enumerate(zip(ours, theirs, shadows, strict=True)):
        dtype, left, right = dtype_of(left), widen(left), widen(right)
        apart = differing(left, right) & (left != right)
        if not apart.any() or (is_noise(right, shadow, dtype) and np.isfinite(left).all()):
            continue
        with np.errstate(all="ignore"):
            gap = np.where(apart, np.nan_to_num(np.abs(left * 1.0 - right), nan=np.inf, posinf=np.inf), 0)
        norm, unit = (
            relative_error(left, right),
            2 * DTYPES["float64" if dtype.real.bits == 64 else "float32"].roundoff,
        )
        excess = norm / (tolerance.ulp32 * unit) if dtype.is_inexact and np.isfinite(gap.max()) else np.inf
        if excess > 1:
            place = gap.argmax()
            values = [show(array.flat[place]) for array in (left, right, widen(shadow))]
            cause = Cause.ACCURACY if np.isfinite(excess) else Cause.NAN if "nan" in values[:2] else Cause.INF
            detail = f"{what}: {apart.mean():.0%} of output {at} differs, by {norm:.2g} of its norm"
            size = excess if np.isfinite(excess) else None
            fault = Fault(
                cause if dtype.is_inexact else Cause.VALUE,
                Blame.UNKNOWN,
                int(apart.sum()),
                size,
                subject_value=values[0],
                baseline_value=values[1],
                true_value=values[2],
                detail=detail,
            )
            faults.append((excess, fault))
    return max(faults, key=lambda pair: pair[0])[1] if faults else None
