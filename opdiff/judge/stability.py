"""Whether a runner gave the same bits when it was asked again."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases.dtypes import Array, widen
from opdiff.cases.memory import identical
from opdiff.judge.oracle import show, summary
from opdiff.judge.output import differing
from opdiff.judge.verdict import Blame, Cause, Fault


def instability(
    inputs: Sequence[Array], first: Sequence[Array], again: Sequence[Array], blame: Blame, how: str
) -> Fault | None:
    """`again` may hold only the leading draws of `first`. `how` says what was different the second time."""
    for output, (before, after) in enumerate(zip(first, again, strict=False)):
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
                worst_input="; ".join(summary(widen(np.asarray(one))) for one in operands),
                subject_value=show(before[place]),
                baseline_value=show(after[place]),
                detail=f"{how}, draw {place[0]}",
                output=output,
            )
    return None
