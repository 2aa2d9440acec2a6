"""From two programs to a verdict."""

import numpy as np

from opdiff.checks.port.compare import compare
from opdiff.engine.ports.verdict import verdict_of
from opdiff.graph import Program, Trace
from opdiff.judge import Verdict
from opdiff.settings import Limits


def trace_of(program: Program, limits: Limits, chip: str | None = None, beside: Trace | None = None) -> Trace:
    graph = program.unfused()
    with program.source.blamed("cannot be run"), np.errstate(all="ignore"):
        return Trace.of(graph, limits, chip)


def check_port(program: Program, original: Trace, limits: Limits, chip: str | None = None) -> Verdict:
    """`chip` is the one to preview, if any."""
    port = trace_of(program, limits, chip, original)
    with np.errstate(all="ignore"):
        return verdict_of(compare(port, original))
