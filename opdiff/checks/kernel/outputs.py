"""Whether two runs of a whole model end in other outputs."""

import cmath
import math
from collections.abc import Sequence

import numpy as np

from opdiff.cases import DTYPES, Array, dtype_of, in_pieces
from opdiff.cases.memory import largest
from opdiff.checks.kernel.facts import Facts
from opdiff.judge import Blame, Cause, Fault, Status, Verdict
from opdiff.judge.apart import (
    all_identical,
    distance_figures,
    error_of,
    gaps,
    is_noise,
    norm_apart,
    relative_error,
    value_at,
)
from opdiff.settings import Tolerance


def from_float64(outputs: Sequence[Array], shadows: Sequence[Array], facts: Facts) -> str:
    """How far the outputs are from the shadow, or why that is not known."""
    pairs = list(zip(outputs, shadows, strict=True))
    if any(math.isinf(norm_apart(*pair)) and math.isfinite(relative_error(*pair)) for pair in pairs):
        return "NaN or infinite in other places than in float64"
    errors, restarts = [error_of(*pair) for pair in pairs], facts.restarts
    error = max(errors, default=0.0)
    worst = (
        f" at worst ({facts.output_names[errors.index(error)]})" if error and facts.output_names[1:] else ""
    )
    if not any(np.isfinite(one).any() for one in outputs) or (restarts and not error):
        return "not measured against float64"
    return f"{error:.2g} from {'a float64 run that took over real values' if restarts else 'float64'}{worst}"


def judge_outputs(
    results: Sequence[Sequence[Array]], shadows: Sequence[Array], tolerance: Tolerance, facts: Facts
) -> Verdict:
    """How far a model's outputs are from the shadow and from each other. Its equations say why."""
    ours, other = results[0], results[1] if results[1:] else shadows
    fault = (
        outputs_apart(ours, other, shadows, tolerance, "runners", facts.output_names) if results[1:] else None
    )
    figures = distance_figures(zip(ours, other, strict=True)) if results[1:] or not facts.restarts else {}
    parts = [
        f"the {side}'s are {from_float64(outputs, shadows, facts)}"
        for side, outputs in zip(("subject", "baseline"), results, strict=False)
        if shadows
    ]
    if results[1:]:
        apart = max(map(norm_apart, ours, other))
        parts.append(
            f"they are {apart:.2g} apart" if math.isfinite(apart) else "they are infinitely far apart"
        )
    if lost := sum(one.size - np.count_nonzero(np.isfinite(one)) for one in ours):
        parts.append(f"{lost} values are not finite")
    status = Status.DIFF if fault else Status.EXACT if all_identical(ours, other) else Status.CLOSE
    figures["all_close"] = fault is None
    return Verdict(
        status, (fault,) if fault else (), figures, f"Outputs, by relative norm: {'; '.join(parts)}"
    )


def outputs_apart(
    ours: Sequence[Array],
    theirs: Sequence[Array],
    shadows: Sequence[Array],
    tolerance: Tolerance,
    reason: str,
    names: Sequence[str],
) -> Fault | None:
    """The worst output that differs by norm past float32's tolerance. In 16 bits nearly any change does."""
    faults = []
    for at, (left, right, shadow) in enumerate(zip(ours, theirs, shadows or theirs, strict=True)):
        dtype = dtype_of(left)
        apart = sum(np.count_nonzero(gaps(*pieces)) for pieces in in_pieces(left, right))
        if not apart or (is_noise(right, shadow, dtype) and np.isfinite(left).all()):
            continue
        (gap, place), norm = largest(gaps, left, right), norm_apart(left, right)
        unit = 2 * DTYPES["float64" if dtype.real.bits == 64 else "float32"].roundoff
        excess = norm / (tolerance.ulp32 * unit) if dtype.is_inexact and np.isfinite(gap) else np.inf
        if excess > 1:
            values = [value_at(array, place) for array in (left, right, shadow)]
            has_nan = any(map(cmath.isnan, values[:2])) and not dtype.is_complex
            cause = Cause.ACCURACY if np.isfinite(excess) else Cause.NAN if has_nan else Cause.INF
            size = excess if np.isfinite(excess) else None
            fault = Fault(
                cause if dtype.is_inexact else Cause.VALUE,
                Blame.UNKNOWN,
                int(apart),
                size,
                error=norm if np.isfinite(norm) else None,
                subject_value=values[0],
                baseline_value=values[1],
                true_value=values[2] if shadows else None,
                reason=reason,
                facts={
                    "share": apart / left.size,
                    "at": at,
                    "name": names[at] if names else f"output {at}",
                    "norm": norm,
                },
            )
            faults.append((excess, fault))
    return max(faults, key=lambda pair: pair[0])[1] if faults else None
