"""A program as a list of nodes, each of which reads earlier ones."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from opdiff.cases import Array
from opdiff.graph.control import Control, Flags
from opdiff.graph.interpreter import Change, Evaluation
from opdiff.graph.op import Op, Role
from opdiff.graph.place import Place

if TYPE_CHECKING:
    from opdiff.graph.program import Program


@dataclass(eq=False, slots=True)
class Node:
    """One result of one op. The nodes of an op with several results follow one another."""

    op: Op
    inputs: tuple[int, ...] = ()
    """The positions of earlier nodes in its graph."""
    dtype: str = ""
    """Its dtype in the real program. It is empty for what is no array."""
    place: Place = field(default_factory=Place)
    name: str = ""
    """For an argument, its path, such as `params['kernel']`."""
    result: int = 0
    """Which of the op's results it is."""
    siblings: tuple["Node", ...] = ()
    """For the first of several results, the nodes of the others."""
    is_live: bool = False
    """Whether an output depends on it."""

    @property
    def results(self) -> tuple["Node", ...]:
        return self, *self.siblings

    @property
    def role(self) -> Role:
        return self.op.role


class Output(NamedTuple):
    node: int
    name: str = ""


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    parameters: list[int] = field(default_factory=list)
    """The nodes that a run may give other values: what the function holds, and then its arguments."""
    outputs: list[Output] = field(default_factory=list)
    held: int = 0
    """How many of the parameters the function holds, and is not passed."""
    whole: Op | None = None
    """All of it as one compiled op on the parameters, if its front end can make that."""
    looked_at: list[int] = field(default_factory=list)
    """The nodes whose values decided what Python did next. With other values it would be another graph."""
    seen: dict[int, Array] = field(default_factory=dict)
    """The real values of the indices and booleans among those, if its front end can steer them."""
    program: "Program | None" = None
    """What it was traced from. The body of a loop or a call has none."""

    def add(self, op: Op, inputs: Sequence[int], dtypes: Sequence[str], place: Place) -> list[int]:
        """Append a node for each of the op's results, and return their positions."""
        first, *others = (
            Node(op, tuple(inputs), one, place, result=at) for at, one in enumerate(dtypes or [""])
        )
        first.siblings, start = tuple(others), len(self.nodes)
        self.nodes += [first, *others]
        return list(range(start, start + len(dtypes)))

    def run(
        self,
        arguments: Sequence[Any] = (),
        *,
        wide: bool = False,
        replace: Mapping[Node, Change] | None = None,
        observe: Callable[[Node, Sequence[Any], Any], None] | None = None,
    ) -> list[Any]:
        """The outputs, computed node by node in the real dtypes or in float64.

        `replace` gives some nodes another value, or another function of their operands.
        `observe` is called with each node, its operands and its value.
        """
        return Evaluation(wide, replace or {}, observe).run(self, arguments)

    def given(self) -> list[Any]:
        """The arrays that its parameters were traced with."""
        return [self.nodes[at].op.real(())[0] for at in self.parameters]

    def walk(self) -> Iterator[Node]:
        """Its nodes, with those inside of its calls, branches and loops."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies if isinstance(node.op, Control) and not node.result else ():
                yield from body.walk()

    @property
    def ends(self) -> list[int]:
        """The position of each output's node."""
        return [output.node for output in self.outputs]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For each node of a finished graph, those that read it."""
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for at, node in enumerate(self.nodes):
            for earlier in dict.fromkeys(node.inputs):
                consumers[earlier].append(at)
        return consumers

    @cached_property
    def last_reads(self) -> list[list[int]]:
        """For each node of a finished graph, the nodes whose values nothing needs after it."""
        freed: list[list[int]] = [[] for _ in self.nodes]
        for at in set(range(len(self.nodes))) - set(self.ends):
            freed[max(self.consumers[at], default=at)].append(at)
        return freed

    def ancestors(
        self, ends: Collection[int], goes_on: Callable[[int], bool] = lambda _: True, most: float = math.inf
    ) -> list[int]:
        """The `ends` and what they read, in order. It passes up to `most` nodes that `goes_on` accepts."""
        found, waiting = set(ends), list(ends)
        while waiting and most > 0:
            if goes_on(at := waiting.pop()):
                earlier = [one for one in dict.fromkeys(self.nodes[at].inputs) if one not in found]
                found.update(earlier)
                waiting += earlier
                most -= 1
        return sorted(found)

    def mark_live(self, used: Flags | None = None) -> list[bool]:
        """Mark the nodes that the `used` outputs depend on, and return which parameters are among them."""
        for at, is_used in zip(self.ends, used or [True] * len(self.ends), strict=False):
            self.nodes[at].is_live |= is_used
        for node in (one for one in reversed(self.nodes) if not one.result):
            node.is_live |= node.op.has_effects
            if any(results := [one.is_live for one in node.results]):
                needed = (
                    node.op.mark_live(results) if isinstance(node.op, Control) else [True] * len(node.inputs)
                )
                for at, is_needed in zip(node.inputs, needed, strict=True):
                    self.nodes[at].is_live |= is_needed
        return [self.nodes[at].is_live for at in self.parameters]
