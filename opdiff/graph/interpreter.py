"""The one way through a graph: the order of its nodes, its calls, branches and loops, and freeing values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from opdiff.cases import Array
from opdiff.graph.control import Branch, Call, Scan, While
from opdiff.graph.op import Function, Op, Role

if TYPE_CHECKING:
    from opdiff.graph.graph import Graph, Node

V = TypeVar("V")
Change = Array | Callable[..., Array]
"""A node's value, or a function that computes it from the node's operands."""


class Interpreter(ABC, Generic[V]):
    """A subclass says what stands for a node's value, and how an op makes one from others."""

    rounds: tuple[int, ...] = ()
    """The round that each loop around the current node is in."""

    @abstractmethod
    def compute(self, node: "Node", operands: list[V]) -> list[V]:
        """The results of an op that holds no graph. `node` is the first of them."""

    @abstractmethod
    def move(self, op: Op, loop: "Node", operands: list[V]) -> V:
        """The result of a move that only serves a loop, such as taking a row."""

    @abstractmethod
    def array(self, value: V) -> Array:
        """The numbers that decide a branch or the end of a loop."""

    def run(self, graph: "Graph", arguments: Sequence[V] = ()) -> list[V]:
        """Without `arguments`, the parameters have the values that they were traced with."""
        values = dict(zip(graph.parameters, arguments, strict=False))
        for at, node in enumerate(graph.nodes):
            if at not in values:
                values.update(enumerate(self.apply(node, [values[one] for one in node.inputs]), at))
            for done in graph.last_reads[at]:
                values.pop(done, None)
        return [values[at] for at in graph.ends]

    def apply(self, node: "Node", operands: list[V]) -> list[V]:
        match op := node.op:
            case Call():
                return self.run(op.bodies[0], operands)
            case Branch():
                return self.run(op.bodies[int(self.array(operands[0]))], operands[1:])
            case Scan():
                return self._scan(node, op, operands)
            case While():
                return self._while(node, op, operands)
        return self.compute(node, operands)

    def round(self, loop: "Node", body: "Graph", arguments: list[V]) -> list[V]:
        return self.run(body, arguments)

    def _round(self, number: int, loop: "Node", body: "Graph", arguments: list[V]) -> list[V]:
        self.rounds = *self.rounds, number
        results = self.round(loop, body, arguments)
        self.rounds = self.rounds[:-1]
        return results

    def _scan(self, node: "Node", op: Scan, operands: list[V]) -> list[V]:
        fixed, carry = operands[: op.fixed], operands[op.fixed :][: op.carried]
        stacks, rows = operands[op.fixed + op.carried :], {}
        for number, at in enumerate(range(op.length)[:: -1 if op.reverse else 1]):
            taken = [self.move(_move(f"[{at}]", partial(_row, at)), node, [one]) for one in stacks]
            results = self._round(number, node, op.bodies[0], [*fixed, *carry, *taken])
            carry, rows[at] = results[: op.carried], results[op.carried :]
        columns = zip(*(rows[at] for at in range(op.length)), strict=True)
        return [*carry, *(self.move(_move("stack", _stack), node, list(one)) for one in columns)]

    def _while(self, node: "Node", op: While, operands: list[V]) -> list[V]:
        tested, fixed = operands[: op.tested], operands[op.tested :][: op.fixed]
        carry = operands[op.tested + op.fixed :]
        for number in count():
            (goes_on,) = self._round(number, node, op.bodies[1], [*tested, *carry])
            if not self.array(goes_on).any():
                break
            results = self._round(number, node, op.bodies[0], [*fixed, *carry])
            if self.array(goes_on).ndim:  # Under vmap, the rows that have ended keep their values.
                pairs = zip(results, carry, strict=True)
                results = [self.move(_move("select_n", _where), node, [goes_on, *pair]) for pair in pairs]
            carry = results
        return carry


@dataclass
class Evaluation(Interpreter[Any]):
    """The run of `Graph.run`, whose values are plain arrays."""

    is_wide: bool
    replace: Mapping["Node", Change]
    observe: Callable[["Node", Sequence[Any], Any], None] | None

    def compute(self, node: "Node", operands: list[Any]) -> list[Any]:
        if node in self.replace and not node.siblings:
            results: list[Any] = [None]
        else:
            results = list(node.op.widest(operands) if self.is_wide else node.op.real(operands))
        for at, one in enumerate(node.results[: len(results)]):
            if one in self.replace:
                results[at] = changed(self.replace[one], operands)
            if self.observe:
                self.observe(one, operands, results[at])
        return results

    def move(self, op: Op, loop: "Node", operands: list[Any]) -> Any:
        return op.widest(operands)[0]

    def array(self, value: Any) -> Array:
        return np.asarray(value)


def changed(change: Change, operands: Sequence[Array]) -> Array:
    return change(*operands) if callable(change) else change


def _move(name: str, function: Callable[..., Array]) -> Op:
    return Function(name, Role.MOVE, function=function)


def _row(at: int, stack: Array) -> Array:
    return stack[at, ...]


def _stack(*rows: Array) -> Array:
    return np.stack(rows)


def _where(goes_on: Array, new: Array, old: Array) -> Array:
    return np.where(goes_on.reshape(goes_on.shape + (1,) * (new.ndim - goes_on.ndim)), new, old)
