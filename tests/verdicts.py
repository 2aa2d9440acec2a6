"""The verdict on a catalogue case, for tests that bring their own outcomes."""

from functools import partial

from opdiff.engine.kinds import outcomes
from opdiff.engine.kinds.catalogue import judge_op
from opdiff.judge.question import Question, WhatChanged


def decide(op, case, inputs, subject, baseline, tolerance, peers=False):
    judge = partial(judge_op, op, case, question=(WhatChanged if peers else Question)(tolerance))
    return outcomes.decide(inputs, subject, baseline, judge, case.inputs in op.traps)
