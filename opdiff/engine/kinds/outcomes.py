"""The verdict on a case from what its runners made of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.judge import FAILURES, Blame, Cause, Fault, Status, Summary, Verdict, scalar
from opdiff.store import Outcome

Judge = Callable[[Sequence[Array], Sequence[Sequence[Array]]], Verdict]
"""Takes a case's inputs, and the outputs of each side that has some."""


def decide(
    inputs: Sequence[Array],
    subject: Outcome,
    baseline: Outcome | None,
    judge: Judge | None,
    is_trap: bool = False,
) -> Verdict:
    """With no `judge` a case is only recorded. A subject is judged even if its baseline failed."""
    if subject.is_unchecked:
        verdict = Verdict.not_checked(subject.reason)
    elif subject.status is not Status.RECORDED:
        verdict = Verdict(subject.status, note=subject.reason if subject.status is Status.UNSUPPORTED else "")
    elif judge is None:
        with np.errstate(invalid="ignore"):
            has_nan = any(np.isnan(piece).any() for one in subject.outputs for (piece,) in in_pieces(one))
        verdict = Verdict(Status.RECORDED, figures={"jax_has_nan": has_nan})
    else:
        verdict = judge(
            inputs, [one.outputs for one in (subject, baseline) if one and one.status is Status.RECORDED]
        )
    if baseline and baseline.status is Status.UNSUPPORTED and subject.status is Status.RECORDED:
        figures = {**verdict.figures, "torch_missing": True}
        verdict = replace(verdict, figures=figures, note=verdict.note or f"no baseline: {baseline.reason}")
    if not (failures := _failures(subject, baseline)):
        return verdict
    if is_trap:  # Each operand repeats one value.
        failures = [replace(one, inputs=tuple(scalar(widen(x).flat[0]) for x in inputs)) for one in failures]
    else:
        failures = [
            replace(one, operands=tuple(Summary.of(widen(x[0, ...])) for x in inputs)) for one in failures
        ]
    figures = {name: value for name, value in verdict.figures.items() if name != "all_close"}
    return replace(
        verdict, status=Status(failures[0].cause), faults=(*failures, *verdict.faults), figures=figures
    )


def held_to_stored(subject: Outcome, stored: Outcome | None) -> Outcome:
    """A missing kernel is an error if another runner of its framework has that kernel."""
    is_missing = subject.status is Status.UNSUPPORTED and not subject.is_unchecked
    if is_missing and stored and stored.status is Status.RECORDED:
        return Outcome(Status.ERROR, reason=f"it has lost a kernel that the baseline has: {subject.reason}")
    return subject


def own_failure(status: Status, reason: str) -> Verdict:
    """For a case in which opdiff or the op's record failed, and no runner did."""
    return Verdict(status, (Fault(Cause(status), Blame.UNKNOWN, errors={"opdiff": reason}),))


def _failures(subject: Outcome, baseline: Outcome | None) -> list[Fault]:
    faults, sides = [], {"subject": subject, "baseline": baseline}
    for cause in FAILURES:
        if errors := {side: one.reason for side, one in sides.items() if one and one.status == Status(cause)}:
            faults.append(Fault(cause, Blame.BOTH if len(errors) == 2 else Blame(*errors), errors=errors))
    return faults
