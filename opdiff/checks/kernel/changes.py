"""Whether the result of many equations has changed since a dump, and whether for the better."""

from collections.abc import Sequence
from dataclasses import replace

from opdiff.cases import Array, dtype_of
from opdiff.cases.case import shape_label
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.kernel.outputs import judge_outputs
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Verdict
from opdiff.judge.apart import norm_apart
from opdiff.settings import Tolerance

RETRACED = "retraced"
"""The op of a case that stands for equations which the dump has in another form."""
_FACTOR = 4
"""A side is blamed if it is this many times as far from float64 as the other."""


def judge_change(
    results: Sequence[Sequence[Array]], shadows: Sequence[Array], tolerance: Tolerance, facts: Facts
) -> Verdict:
    """With no `shadows`, the two sides differ in float64 too."""
    if fault := _other_types(results):
        return Verdict(Status.DIFF, (fault,), {"all_close": False})
    verdict = judge_outputs(results, shadows, tolerance, facts)
    return replace(verdict, faults=tuple(_blamed(fault, results, shadows) for fault in verdict.faults))


def _other_types(results: Sequence[Sequence[Array]]) -> Fault | None:
    shapes = [tuple(shape_label([one.shape[1:]]) for one in side) for side in results]
    dtypes = [tuple(one.dtype.name for one in side) for side in results]
    for cause, (ours, theirs) in ((Cause.SHAPE, shapes), (Cause.DTYPE, dtypes)):
        if ours != theirs:
            return Fault(cause, Blame.UNKNOWN, subject_value=ours, baseline_value=theirs)
    return None


def _blamed(fault: Fault, results: Sequence[Sequence[Array]], shadows: Sequence[Array]) -> Fault:
    if not shadows:
        return replace(fault, blame=Blame.NEITHER, reason="other mathematics", diagnosis=Diagnosis.PORT)
    at = fault.facts["at"]
    if not dtype_of(results[0][at]).is_inexact:
        return replace(fault, true_value=None)
    ours, theirs = (norm_apart(side[at], shadows[at]) for side in results)
    blame = (
        Blame.SUBJECT
        if ours > _FACTOR * theirs
        else Blame.BASELINE
        if theirs > _FACTOR * ours
        else Blame.UNKNOWN
    )
    return replace(fault, blame=blame, reason="changed", facts={**fault.facts, "now": ours, "before": theirs})
