"""Which front end a function needs."""

import sys
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax

from opdiff.graph.jax.traced import Traced
from opdiff.graph.program import Program
from opdiff.graph.reach import reachable
from opdiff.graph.source import ModelSource


def program_of(
    source: ModelSource,
    function: Any,
    arguments: tuple[Any, ...],
    scalars: Collection[float] | None = None,
    compiles: bool = False,
) -> Program:
    """If it will be compared with another program, `scalars` are those known of that.

    `compiles` puts a PyTorch program under `torch.compile`.
    """
    if framework_of(function, arguments) == "jax":
        if compiles:
            raise source.refusal("is a JAX program, and path=compile is for PyTorch. Leave that out.")
        return Traced.of(source, function, arguments, scalars)
    from opdiff.graph.torch.program import Taped

    return Taped(source, function, arguments, scalars, compiles)


def framework_of(function: Any, arguments: Sequence[Any]) -> str:
    """By the arrays among its arguments, or else by what it refers to.

    A JAX function may hold the tensors that its weights came from, so any sign of JAX decides there.
    """
    if "torch" not in sys.modules:
        return "jax"
    if given := next(_signs(None, arguments), None):
        return given
    return "torch" if set(_signs(function, ())) == {"torch"} else "jax"


def _signs(function: Any, arguments: Sequence[Any]) -> Iterator[str]:
    torch = sys.modules["torch"]
    for _, value in reachable(function, arguments):
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        package = home.partition(".")[0] if isinstance(home, str) else ""
        if isinstance(value, jax.Array) or package in ("jax", "flax", "equinox"):
            yield "jax"
        elif isinstance(value, torch.Tensor | torch.nn.Module) or package == "torch":
            yield "torch"
