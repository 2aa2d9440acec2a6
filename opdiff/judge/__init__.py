"""Arrays, a truth and a rule in; a verdict out. No framework and no I/O."""

from opdiff.judge.fault import FAILURES, Blame, Cause, Diagnosis, Fault, Reach, Summary, scalar
from opdiff.judge.question import Question, RecordOnly, WhatChanged
from opdiff.judge.truth import Rule, Truth, magnitudes
from opdiff.judge.verdict import Status, Verdict
