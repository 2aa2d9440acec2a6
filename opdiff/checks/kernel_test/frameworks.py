"""Which framework a kernel and a reference are written in.

Code such as `x.var(-1)` runs in each, with another meaning. So a function is first called with the kind of
arrays that the user passed or that it refers to, and with the other kind only if it refuses those.
"""

from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any, TypeVar

import jax

from opdiff.cases.dtypes import DType
from opdiff.checks.kernel_test.arguments import Arguments, pytorch
from opdiff.checks.kernel_test.kernel import JaxKernel, Kernel, TorchKernel
from opdiff.checks.kernel_test.reference import ArrayReference, Reference, TorchReference
from opdiff.errors import first_line
from opdiff.graph.source import named_values

_Side = TypeVar("_Side", Kernel, Reference)


def kernel_of(fn: Callable[..., Any], arguments: Arguments, cast: DType | None) -> Kernel:
    def tried(kind: type[Kernel]) -> Kernel:
        kernel = kind(fn, arguments, cast)
        kernel.result(arguments.examples)
        return kernel

    if _expects_tensors(fn, arguments):
        return _first_that_runs(tried, [TorchKernel, JaxKernel])
    # With JAX's arrays it is meant for JAX, and it must not pass because PyTorch allows `x[0] = 1`.
    if not pytorch() or any(isinstance(leaf, jax.Array) for leaf in arguments.given):
        return JaxKernel(fn, arguments, cast)
    return _first_that_runs(tried, [JaxKernel, TorchKernel])


def reference_of(reference: Callable[..., Any], arguments: Arguments) -> Reference:
    kinds: list[type[Reference]] = [ArrayReference, TorchReference] if pytorch() else [ArrayReference]
    if _expects_tensors(reference, arguments):
        kinds.reverse()
    try:
        return _first_that_runs(lambda kind: kind(reference, arguments), kinds)
    except Exception as error:
        raise ValueError(f"the reference raised on the example, in float64: {first_line(error)}") from error


def _expects_tensors(function: Callable[..., Any], arguments: Arguments) -> bool:
    if not (torch := pytorch()):
        return False
    held = [function, *(value for _, value in named_values(function, ()))]
    # JAX decides first, because `jax.nn` also counts as a use of a global `nn`.
    is_jax = any(one is jax or one is jax.numpy for one in held)
    return not is_jax and any(map(torch.is_pytorchs, [*held, *arguments.given]))


def _failed_in_pytorch(error: Exception) -> bool:
    """Whether a function took tensors and failed on them, which a run in JAX must not hide."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return isinstance(error, RuntimeError | IndexError) and not any(one.startswith("jax.") for one in modules)


def _first_that_runs(tried: Callable[[Any], _Side], kinds: Sequence[type[_Side]]) -> _Side:
    first, *others = kinds
    try:
        return tried(first)
    except Exception as error:
        if first in (TorchKernel, TorchReference) and _failed_in_pytorch(error):
            raise
        for other in others:
            try:
                return tried(other)
            except Exception as second:
                error.add_note(f"Called as a function of {other.framework}, it raised {first_line(second)}")
        raise
