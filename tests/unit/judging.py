"""Cases for the judge, made without any framework."""

import numpy as np

from opdiff.cases.dtypes import DTYPES, widen
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation
from opdiff.judge.question import Question, WhatChanged
from opdiff.judge.truth import Rule
from opdiff.settings import Tolerance


def verdict_of(
    truth, operands, *results, dtype="float32", peers=False, tolerance=None, keep_errors=False, **expectation
):
    """Judge one draw. Results are rounded to `dtype`; a tuple of arrays is taken as it is."""
    form = DTYPES[dtype]
    expectation = Expectation(
        form, **{"rule": Rule.ELEMENTWISE, "truth": truth, "pointwise": True, **expectation}
    )
    inputs = [form.narrow(np.asarray(operand))[None] for operand in operands]
    outputs = [one if isinstance(one, tuple) else (form.narrow(np.asarray(one)),) for one in results]
    return judge(
        expectation,
        inputs,
        [[one[None] for one in side] for side in outputs],
        (WhatChanged if peers else Question)(tolerance or Tolerance()),
        keep_errors,
    )


def findings(verdict):
    return sorted((str(fault.cause), str(fault.blame)) for fault in verdict.faults)


def held(values, dtype="float32"):
    return widen(DTYPES[dtype].narrow(np.asarray(values)))


def moved(values, at, ulp, dtype="float32"):
    """The values, rounded, with one of them `ulp` steps higher."""
    values = held(values, dtype).copy()
    values[at] += ulp * DTYPES[dtype].spacing(values[at])
    return values


def changed(values, at, value):
    values = np.array(values)
    values[at] = value
    return values
