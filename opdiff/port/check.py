"""From two functions and their arguments to a verdict."""

from typing import Any

import numpy as np

from opdiff.judge import Verdict
from opdiff.model.source import ModelSource
from opdiff.port.compare import compare
from opdiff.port.jax_trace import trace_jax
from opdiff.port.trace import Trace
from opdiff.port.verdict import verdict_of
from opdiff.settings import Limits


def trace_original(
    framework: str, source: ModelSource, function: Any, arguments: tuple[Any, ...], limits: Limits
) -> Trace:
    with np.errstate(all="ignore"):
        if framework == "jax":
            return trace_jax(source, function, arguments, (), limits)
        from opdiff.port.torch_trace import trace_torch

        return trace_torch(source, function, arguments, limits)


def check_port(
    source: ModelSource,
    function: Any,
    arguments: tuple[Any, ...],
    original: Trace,
    limits: Limits,
    chip: str | None = None,
) -> Verdict:
    """`chip` is the one to preview, if any."""
    with np.errstate(all="ignore"):
        port = trace_jax(source, function, arguments, original.scalars, limits, chip)
        return verdict_of(compare(port, original))
