"""A trace whose shapes and loops are those of its own float64 values.

Where rounding sends a token to another expert, the graph of the real call fits no run in float64.
"""

from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Graph, Program, Trace, is_float
from opdiff.graph.alignment.arguments import pair_arguments
from opdiff.graph.values import sample
from opdiff.settings import Limits


def steered_trace(program: Program, limits: Limits, beside: Trace | None = None, **options: Any) -> Trace:
    """Of the unfused graph. It takes float64's branches, unless they give outputs of other shapes.

    Those depend on the arguments, which take their values from the trace `beside` it.
    """

    def traced(graph: Graph) -> Trace:
        return Trace.of(graph, limits, beside=beside, **options)

    trace = traced(program.unfused())
    if not any(is_float(trace.nodes[at].value) for at in trace.ancestors(list(trace.seen))):
        return trace
    own = {at: trace.nodes[at].value for at in trace.arguments}
    if beside:
        pair_arguments(trace, beside)
    if all(np.array_equal(trace.nodes[at].value, real) for at, real in trace.seen.items()):
        return trace
    given = {
        _key(value): trace.nodes[at].value for at, value in own.items() if trace.nodes[at].value is not value
    }
    del trace
    trace = traced(program.steered(lambda value: given.get(_key(value))))
    fits = [one.shape for one in trace.returned] == [one.shape for one in trace.wide_outputs]
    return trace if fits else traced(program.unfused())


def _key(value: Array) -> tuple[Any, ...]:
    return value.shape, sample(value).tobytes()
