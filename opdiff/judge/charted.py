"""A verdict with the curves that a chart shows of its errors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opdiff.judge.case import Outputs, judge
from opdiff.judge.curve import error_curve
from opdiff.judge.expectation import Expectation
from opdiff.judge.question import Question
from opdiff.judge.verdict import Verdict


def charted(
    expectation: Expectation, inputs: Outputs, results: Sequence[Outputs], question: Question
) -> Verdict:
    verdict = judge(expectation, inputs, results, question, keep_errors=True)
    if "subject_ulp" not in verdict.figures:
        return replace(verdict, errors=())
    ours, *others = verdict.errors
    candidates = [*(inputs if expectation.pointwise else ()), results[0][0]]
    sizes = next((one for one in candidates if one.size == len(ours)), np.zeros(len(ours)))
    curves = [error_curve(ours, sizes)]
    for theirs in others:
        if theirs is ours:
            curves.append(curves[0])
        else:
            curves.append(error_curve(theirs, sizes) if len(theirs) == len(ours) else None)
    return replace(verdict, errors=(), curves=tuple(curves))
