"""Whether a runner gave the same bits when it was asked again."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases import Array, identical, widen
from opdiff.judge.fault import Blame, Cause, Fault, Summary, scalar
from opdiff.judge.output import differing


def instability(
    inputs: Sequence[Array], first: Sequence[Array], again: Sequence[Array], blame: Blame
) -> Fault | None:
    """`again` may hold only the leading draws of `first`."""
    types = [tuple(f"{one.dtype.name}{list(one.shape[1:])}" for one in run) for run in (first, again)]
    if types[0] != types[1]:
        return Fault(
            Cause.UNSTABLE, blame, subject_value=types[0], baseline_value=types[1], reason="second run"
        )
    for output, (before, after) in enumerate(zip(first, again, strict=True)):
        before = before[: len(after)]
        if before.shape != after.shape or identical(before, after):
            continue
        before, after = widen(before), widen(after)
        if len(apart := np.argwhere(differing(before, after))):
            place = tuple(apart[0])
            operands = [array[place if array.shape[1:] == before.shape[1:] else place[0]] for array in inputs]
            return Fault(
                Cause.UNSTABLE,
                blame,
                elements=len(apart),
                operands=tuple(Summary.of(widen(np.asarray(one))) for one in operands),
                subject_value=scalar(before[place]),
                baseline_value=scalar(after[place]),
                draw=int(place[0]),
                reason="second run",
                output=output,
            )
    return None
