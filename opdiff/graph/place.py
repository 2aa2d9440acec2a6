"""Where in the user's code, and where in its run, a node is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from opdiff.loading import is_numerical_library


@dataclass(frozen=True)
class Place:
    stack: tuple[str, ...] = ()
    """Frames as `file:line (function)`, the innermost first, without those of the framework."""
    function: str = ""
    """The public function or layer of a library that the user's line called, such as `optax.adam`."""
    call: str = ""
    """The framework's own function that the node is a part of, such as `jax.nn.gelu`."""
    module: str = ""
    is_backward: bool = False
    """Whether it lies in the backward pass of a derivative."""
    rounds: tuple[int, ...] = ()
    """In a run, the round of each loop around it."""

    @cached_property
    def line(self) -> str:
        """The user's `file:line`."""
        return source_of(self.stack)


def users_frame(stack: Sequence[str]) -> str:
    """The innermost frame outside of the numerical libraries, which says more than one in a layer."""
    return next((one for one in stack if not is_numerical_library(one)), stack[0] if stack else "")


def source_of(stack: Sequence[str]) -> str:
    """The `file:line` of the user's frame."""
    return users_frame(stack).rpartition(" (")[0]
