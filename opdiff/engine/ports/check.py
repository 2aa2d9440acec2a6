"""From two functions and their arguments to a verdict."""

from typing import Any

import numpy as np

from opdiff.checks.port.compare import compare
from opdiff.engine.ports.verdict import verdict_of
from opdiff.graph import Graph, Trace
from opdiff.graph.jax.traced import Traced
from opdiff.graph.source import ModelSource
from opdiff.judge import Verdict
from opdiff.settings import Limits


def trace_original(
    framework: str, source: ModelSource, function: Any, arguments: tuple[Any, ...], limits: Limits
) -> Trace:
    if framework == "jax":
        return _trace(source, Traced.of(source, function, arguments, ()).graph(), limits)
    from opdiff.graph.torch.tape import trace_torch

    return _trace(source, trace_torch(source, function, arguments), limits)


def check_port(
    source: ModelSource,
    function: Any,
    arguments: tuple[Any, ...],
    original: Trace,
    limits: Limits,
    chip: str | None = None,
) -> Verdict:
    """`chip` is the one to preview, if any."""
    port = _trace(source, Traced.of(source, function, arguments, original.scalars).graph(), limits, chip)
    with np.errstate(all="ignore"):
        return verdict_of(compare(port, original))


def _trace(source: ModelSource, graph: Graph, limits: Limits, chip: str | None = None) -> Trace:
    with source.blamed("cannot be run"), np.errstate(all="ignore"):
        return Trace.of(graph, limits, chip)
