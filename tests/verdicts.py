"""The verdict on a catalogue case, for tests that bring their own outcomes."""

from functools import partial

from opdiff.work import verdict


def decide(op, case, inputs, subject, baseline, tolerance, peers=False):
    judge = partial(verdict.judge_case, op, case, tolerance=tolerance, peers=peers)
    return verdict.decide(op, case, inputs, subject, baseline, judge)
