"""Where in a model, and in its run, an equation is."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opdiff.loading import is_installed
from opdiff.model.functions import public_function, scope_of
from opdiff.model.source import ModelSource, source_of, users_frame


@dataclass(frozen=True)
class Place:
    stack: tuple[str, ...] = ()
    function: str = ""
    """The library's function that the user's line called."""
    scope: str = ""
    rounds: tuple[int, ...] = ()
    """Of the loops around it."""

    @cached_property
    def line(self) -> str:
        """The user's `file:line`."""
        return source_of(self.stack)

    @property
    def call(self) -> tuple[str, str]:
        """The same for all equations of one call of a library's function, also if that is the whole model."""
        return "" if is_installed(self.line) else self.line, self.function

    def of(self, equation: Any, source: ModelSource) -> "Place":
        """The place of an equation that lies in the one at this place."""
        stack = tuple(source.stack_of(equation, self.stack))
        # A function of the user's that a library calls, such as the body of a scan, starts anew.
        outer = self.function if users_frame(stack) == users_frame(self.stack) else ""
        scope = "/".join(filter(None, [self.scope, scope_of(equation)]))
        return Place(stack, outer or public_function(equation), scope, self.rounds)

    def in_round(self, number: int) -> "Place":
        return replace(self, rounds=(*self.rounds, number))
