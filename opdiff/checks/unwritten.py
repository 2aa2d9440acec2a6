"""Memory that a kernel never wrote, and that reaches the outputs."""

from collections.abc import Iterator
from dataclasses import replace

from opdiff.checks.formula import READS_UNWRITTEN
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.graph import FROM_UNWRITTEN, is_float
from opdiff.judge import Cause


def unwritten_memory(run: Run) -> Iterator[CheckResult]:
    """It is named at the first line that computes with such memory, or else at the kernel that returns it."""
    outputs = {
        one.history.marks.get(READS_UNWRITTEN, 0): at
        for at, one in enumerate(run.outputs)
        if one.history.origin == FROM_UNWRITTEN
    }
    for number, at in outputs.items():
        cause = Cause.NAN if is_float(run.outputs[at].real) else Cause.VALUE
        fault = replace(run.fault_at(element := run.worst(at), "unwritten", {}), cause=cause, true_value=None)
        symptoms = run.symptoms(element) if cause is Cause.NAN else []
        yield CheckResult("unwritten", run.first.readers.get(number, WHOLE), fault, 1.0, symptoms)
