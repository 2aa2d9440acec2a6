"""The verdict on a case from what its runners made of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array, widen
from opdiff.cases.memory import in_pieces
from opdiff.judge.case import Standard, judge
from opdiff.judge.curve import error_curve
from opdiff.judge.oracle import summary
from opdiff.judge.verdict import Blame, Cause, Fault, Status, Verdict
from opdiff.ops.record import Op
from opdiff.settings import Tolerance
from opdiff.store.record import Outcome

_FAILED = (Status.CRASH, Status.TIMEOUT, Status.ERROR)
Judge = Callable[[Sequence[Array], Sequence[Sequence[Array]]], Verdict]
"""From a case's inputs, and the outputs of each side that has some."""


def judge_case(
    op: Op,
    case: Case,
    inputs: Sequence[Array],
    results: Sequence[Sequence[Array]],
    tolerance: Tolerance,
    peers: bool,
) -> Verdict:
    try:
        return charted(op.standard(case), inputs, results, tolerance, peers)
    except NotImplementedError as error:
        return Verdict(Status.UNSUPPORTED, note=f"no truth: {error}")


def charted(
    standard: Standard,
    inputs: Sequence[Array],
    results: Sequence[Sequence[Array]],
    tolerance: Tolerance,
    peers: bool,
) -> Verdict:
    verdict = judge(standard, inputs, results, tolerance, peers, keep_errors=True)
    if "subject_ulp" not in verdict.figures:
        return replace(verdict, errors=())
    count = len(verdict.errors[0])
    candidates = [*(inputs if standard.pointwise else ()), results[0][0]]
    sizes = next((one for one in candidates if one.size == count), np.zeros(count))
    curves = [error_curve(verdict.errors[0], sizes)]
    for errors in verdict.errors[1:]:
        curves.append(
            curves[0]
            if errors is verdict.errors[0]
            else error_curve(errors, sizes)
            if len(errors) == count
            else None
        )
    return replace(verdict, errors=(), curves=tuple(curves))


def decide(
    op: Op,
    case: Case,
    inputs: Sequence[Array],
    subject: Outcome,
    baseline: Outcome | None,
    judge_: Judge | None,
) -> Verdict:
    """With no `judge_` a case is only recorded. A subject is judged even if its baseline failed."""
    answered = baseline is not None and baseline.status is Status.RECORDED
    if subject.status is not Status.RECORDED:
        verdict = Verdict(subject.status, note=subject.reason if subject.status is Status.UNSUPPORTED else "")
    elif judge_ is None:
        with np.errstate(invalid="ignore"):
            has_nan = any(np.isnan(piece).any() for one in subject.outputs for (piece,) in in_pieces(one))
        verdict = Verdict(Status.RECORDED, figures={"jax_has_nan": has_nan})
    else:
        results = [subject.outputs, *([baseline.outputs] if baseline and answered else [])]
        verdict = judge_(inputs, results)
    if baseline and baseline.status is Status.UNSUPPORTED and subject.status is Status.RECORDED:
        figures = {**verdict.figures, "torch_missing": True}
        verdict = replace(verdict, figures=figures, note=verdict.note or f"no baseline: {baseline.reason}")

    failures = _failures(op, case, inputs, subject, baseline)
    if not failures:
        return verdict
    figures = {name: value for name, value in verdict.figures.items() if name != "all_close"}
    return replace(
        verdict, status=Status(failures[0].cause), faults=(*failures, *verdict.faults), figures=figures
    )


def own_failure(status: Status, reason: str) -> Verdict:
    fault = Fault(Cause(status), Blame.UNKNOWN, detail=f"the op's record or opdiff itself: {reason}")
    return Verdict(status, (fault,))


def _failures(
    op: Op, case: Case, inputs: Sequence[Array], subject: Outcome, baseline: Outcome | None
) -> list[Fault]:
    faults = []
    for status in _FAILED:
        sides = {"subject": subject, "baseline": baseline}
        reasons = {side: one.reason for side, one in sides.items() if one and one.status is status}
        if not reasons:
            continue
        blame = Blame.BOTH if len(reasons) == 2 else Blame(next(iter(reasons)))
        shown = (array.reshape(-1)[0] if case.inputs in op.traps else array[0, ...] for array in inputs)
        faults.append(
            Fault(
                Cause(status),
                blame,
                worst_input=("; ", ", ")[case.inputs in op.traps].join(
                    summary(widen(np.asarray(one))) for one in shown
                ),
                detail="; ".join(f"{side}: {reason}" for side, reason in reasons.items()),
            )
        )
    return faults
