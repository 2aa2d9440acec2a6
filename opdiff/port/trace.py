"""Every value of one run of a program in float64, whichever framework it is written in."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from opdiff.cases import Array
from opdiff.errors import Refusal
from opdiff.model.source import source_of
from opdiff.port.values import is_telling
from opdiff.settings import Limits


class Role(StrEnum):
    ARGUMENT = "argument"
    """An array that the program was given or holds: an input, a weight or a table."""
    LITERAL = "literal"
    MOVE = "move"
    """Elements of its inputs, rearranged or cast."""
    COMPUTE = "compute"


@dataclass(slots=True)
class Node:
    op: str
    role: Role
    inputs: tuple[int, ...]
    """The places of earlier nodes in the trace."""
    value: Array
    """Floats are in float64, except that an argument and its moves keep their dtype."""
    format: str
    """The dtype in which the real program computes it, or to which a dot cuts its operands."""
    stack: tuple[str, ...] = ()
    name: str = ""
    """The path of an argument, or of the module that computes it."""
    call: str = ""
    """The library call that it is part of."""
    is_random: bool = False
    is_rounded: bool = False
    """It has no form in float64, and so holds the real program's value."""

    @property
    def counts(self) -> bool:
        """Whether it is a computed value that a match would say something about."""
        return self.role is Role.COMPUTE and is_telling(self.value)

    @property
    def is_row(self) -> bool:
        """It is what one round of a scan takes from a stack, and its op is the index, such as `[3]`."""
        return self.op.startswith("[")


class Output(NamedTuple):
    name: str
    node: int
    real: Array
    """What the program returns in its own dtypes."""


@dataclass
class Trace:
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    scalars: set[float] = field(default_factory=set)
    """The Python numbers that it computes with, before any rounding."""
    platform: str = "cpu"
    """Where the real program ran."""
    limits: Limits | None = None
    _bytes: int = 0

    def add(self, node: Node) -> int:
        self._bytes += 0 if node.role is Role.MOVE else node.value.nbytes
        if self.limits and len(self.nodes) >= self.limits.cases:
            raise Refusal(
                f"it has more than {self.limits.cases} values. Use smaller inputs, or raise limits.cases."
            )
        if self.limits and self._bytes > self.limits.model_bytes:
            raise Refusal(
                f"its weights and values take more than {self.limits.model_bytes} bytes. "
                "Use smaller inputs, or raise limits.model_bytes."
            )
        self.nodes.append(node)
        return len(self.nodes) - 1

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For a finished trace."""
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for at, node in enumerate(self.nodes):
            for earlier in dict.fromkeys(node.inputs):
                consumers[earlier].append(at)
        return consumers

    @property
    def arguments(self) -> list[int]:
        """Those that an output depends on."""
        return [
            at
            for at in self.ancestors([one.node for one in self.outputs])
            if self.nodes[at].role is Role.ARGUMENT
        ]

    def origin(self, at: int) -> int:
        """The node whose elements this one holds, through any moves."""
        while self.nodes[at].role is Role.MOVE and len(self.nodes[at].inputs) == 1:
            at = self.nodes[at].inputs[0]
        return at

    def is_argument(self, at: int) -> bool:
        """Or a move of one."""
        return self.nodes[self.origin(at)].role is Role.ARGUMENT

    def with_a_line(self, at: int) -> int:
        """The node itself, or its first use if it is an argument or a scan's row of one."""
        while self.consumers[at] and not self.nodes[at].counts:
            node = self.nodes[at]
            if node.stack and not (node.is_row and self.is_argument(at)):
                break
            at = self.consumers[at][0]
        return at

    def source(self, at: int) -> str:
        return source_of(self.nodes[at].stack)

    def ancestors(
        self, ends: Collection[int], goes_on: Callable[[int], bool] = lambda _: True, most: float = math.inf
    ) -> list[int]:
        """In order, with the ends. It follows the inputs of up to `most` nodes of which `goes_on` says so."""
        found, waiting = set(ends), list(ends)
        while waiting and most > 0:
            if goes_on(at := waiting.pop()):
                earlier = [one for one in dict.fromkeys(self.nodes[at].inputs) if one not in found]
                found.update(earlier)
                waiting += earlier
                most -= 1
        return sorted(found)
