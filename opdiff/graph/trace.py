"""A graph's run in float64 as a graph of its own, with every loop unrolled and every value kept."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.errors import Refusal
from opdiff.graph.graph import Graph, Node, Output
from opdiff.graph.interpreter import Change, Interpreter, changed
from opdiff.graph.op import Function, Given, Op, Role, widened
from opdiff.graph.values import MASKED, CornerIndex, is_distinctive, is_same, sample
from opdiff.settings import Limits

_LEAST_SHARED = 1 << 16
_READS_OF_A_LOOP = 3
"""A tied weight or a backward pass makes two."""


@dataclass(eq=False)
class TracedNode(Node):
    """A node with its value in the run."""

    value: Array = field(kw_only=True)
    """Floats are in float64, except that an argument and its moves keep their dtype."""
    format: str = ""
    """Its dtype, or the narrower format to which a product cuts its operands."""
    roundoff: float = 0.0
    """The relative error that its value may have, if it was rounded beforehand or has no form in float64."""
    is_inner: bool = False
    """Whether it is a step inside a fused op. Nothing is computed from it."""

    def wide(self, *operands: Array) -> Array:
        """Its value for other operands."""
        return self.op.widest(operands)[self.result]

    @property
    def leeway(self) -> float:
        """For an argument or a constant, the relative error that a rounding before the run may have left.

        It is at least float32's, since the other program's may have been rounded to that.
        """
        return max(
            self.roundoff,
            roundoff_of(self.value.dtype.name),
            min(roundoff_of(self.dtype), roundoff_of("float32")),
        )

    @property
    def counts(self) -> bool:
        """Whether it is a computed value that a match would say something about."""
        return self.role is Role.COMPUTE and is_distinctive(self.value)

    @cached_property
    def is_new(self) -> bool:
        """Whether it counts, and its numbers are not just those of an operand in other places, or masked."""
        return not self.op.only_copies and self.counts and not (sample(self.value).real <= MASKED).any()

    @property
    def is_row(self) -> bool:
        """Whether it is what one round of a scan takes from a stack. Its op is then named like `[3]`."""
        return self.op.name.startswith("[")


@dataclass(eq=False)
class Trace(Graph):
    nodes: list[TracedNode] = field(default_factory=list)  # type: ignore[assignment]
    returned: Sequence[Array] = ()
    """The outputs of a plain call of the real program."""
    scalars: set[float] = field(default_factory=set)
    platform: str = "cpu"
    framework: str = "jax"
    is_eager: bool = False
    can_run: bool = True
    """False for one from a dump, whose ops have only their names."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        limits: Limits,
        chip: str | None = None,
        opens_ops: bool = True,
        beside: "Trace | None" = None,
    ) -> "Trace":
        """`chip` is one whose products the real outputs are to preview.

        `opens_ops` adds the inner steps of fused ops. A large value that the trace `beside` it has is shared.
        """
        program = graph.program
        assert program is not None
        # The plain call comes first, so that its memory is free before the trace takes its own.
        trace = cls(returned=program.outputs(chip), scalars=set(program.scalars), platform=program.platform)
        trace.framework, trace.is_eager = program.framework, program.is_eager
        unrolling = _Unrolling(trace, limits, chip or program.platform, opens_ops, beside)
        ends = unrolling.run(graph)
        trace.looked_at += [unrolling.places[graph.nodes[at]] for at in graph.looked_at]
        trace.seen = {unrolling.places[graph.nodes[at]]: real for at, real in graph.seen.items()}
        trace.outputs = [Output(at, one.name) for at, one in zip(ends, graph.outputs, strict=True)]
        return trace

    @property
    def wide_outputs(self) -> list[Array]:
        return [self.nodes[at].value for at in self.ends]

    @property
    def arguments(self) -> list[int]:
        """The arguments that an output depends on."""
        return [at for at in self.ancestors(self.ends) if self.nodes[at].role is Role.ARGUMENT]

    def operands(self, at: int) -> list[Array]:
        return [self.nodes[one].value for one in self.nodes[at].inputs]

    def origin(self, at: int) -> int:
        """The node whose elements this one holds, through any moves."""
        while self.nodes[at].role is Role.MOVE and len(self.nodes[at].inputs) == 1:
            at = self.nodes[at].inputs[0]
        return at

    def is_argument(self, at: int) -> bool:
        """Whether it is an argument, or a move of one."""
        return self.nodes[self.origin(at)].role is Role.ARGUMENT

    def with_a_line(self, at: int) -> int:
        """The node itself, or its first use if it is an argument or a scan's row of one."""
        while self.consumers[at] and not self.nodes[at].counts:
            node = self.nodes[at]
            if node.place.stack and not (node.is_row and self.is_argument(at)):
                break
            at = self.consumers[at][0]
        return at

    def source(self, at: int) -> str:
        return self.nodes[at].place.line

    @cached_property
    def frames(self) -> set[str]:
        return {frame for node in self.nodes for frame in node.place.stack}

    def readers(self, at: int) -> list[int]:
        """The nodes that compute with it, through any moves."""
        later = self.consumers[at]
        return [
            one
            for its in later
            for one in (self.readers(its) if self.nodes[its].role is Role.MOVE else [its])
        ]

    def call_around(self, at: int) -> list[int]:
        """The nodes next to one that come from the same call of the same library function."""
        place = self.nodes[at].place

        def is_same(other: int) -> bool:
            its = self.nodes[other].place
            return bool(place.call) and (its.call, its.stack) == (place.call, place.stack)

        before, after = range(at - 1, -1, -1), range(at + 1, len(self.nodes))
        return sorted([*takewhile(is_same, before), at, *takewhile(is_same, after)])

    @cached_property
    def sites(self) -> list[tuple[Any, ...]]:
        """For each node, a key that the same op of the same line has in other rounds and layers."""
        sites, counts = list[tuple[Any, ...]](), dict[tuple[str, ...], Counter[str]]()
        for at, node in enumerate(self.nodes):
            stack, name = node.place.stack, "row" if node.is_row else node.op.name
            if not stack:
                sites.append(((), name, at))
                continue
            # A line starts anew once one that it did not call has run.
            counts = {key: one for key, one in counts.items() if stack[-len(key) :] == key}
            counts.setdefault(stack, Counter())
            counts[stack][name] += 1
            sites.append((stack, name, counts[stack][name]))
        return sites

    def site_of(self, at: int) -> tuple[Any, ...]:
        """As in `sites`, but one for all rounds of a comprehension, which never leaves its line."""
        stack, name, count = self.sites[at]
        return stack, name, 0 if stack and "comp>" in stack[0] else count

    def rerun(self, changes: Mapping[int, Change], among: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """The new value of each of these nodes that a change reaches. No node is altered."""
        values: dict[int, Array] = {}
        for at in among:
            node = self.nodes[at]
            if at in changes or any(one in values for one in node.inputs):
                operands = [values.get(one, self.nodes[one].value) for one in node.inputs]
                values[at] = changed(changes.get(at, node.wide), operands)
                yield at, values[at]

    def outputs_with(self, changes: Mapping[int, Change]) -> list[Array]:
        """The outputs in float64 with these changes. It holds no more values than a run does."""
        inner: dict[Node, Change] = {node: node.value for node in self.nodes if node.is_inner}
        return self.run(wide=True, replace={**inner, **{self.nodes[at]: one for at, one in changes.items()}})

    def give(self, arguments: Mapping[int, Array]) -> None:
        """Give some arguments other values for good, and compute again what follows from them."""
        for at, value in arguments.items():
            self.nodes[at].op, self.nodes[at].roundoff = Given("argument", Role.ARGUMENT, value=value), 0.0
        for at, value in self.rerun(arguments, range(len(self.nodes))):
            self.nodes[at].value = value


class _Weights:
    """Widening a weight takes longer than a token's product with it, so a loop's are kept wide."""

    def __init__(self, room: int) -> None:
        self._room, self._reads, self._wide = room, Counter[Any](), dict[Any, Array]()

    def wide(self, array: Array) -> Array:
        if array.nbytes < _LEAST_SHARED or 0 in array.strides:
            return array
        self._reads[key := (array.ctypes.data, array.shape, array.strides, array.dtype)] += 1
        if self._reads[key] == _READS_OF_A_LOOP and 8 * array.size <= self._room:
            self._wide[key], self._room = widened(array), self._room - 8 * array.size
        return self._wide.get(key, array)


class _Unrolling(Interpreter[int]):
    """Its values are positions in the trace."""

    def __init__(
        self, trace: Trace, limits: Limits, chip: str, opens_ops: bool, beside: Trace | None
    ) -> None:
        self._trace, self._limits, self._chip = trace, limits, chip
        self._bytes, self._opens_ops = 0, opens_ops
        self._shared = [one.value for one in beside.nodes if _is_worth_sharing(one)] if beside else []
        self.places: dict[Node, int] = {}
        """Where each node of the graph came to lie."""
        self._index = CornerIndex(self._shared)
        self._weights = _Weights(limits.model_bytes // 4)

    def array(self, value: int) -> Array:
        self._trace.looked_at.append(value)
        return self._value(value)

    def _value(self, at: int) -> Array:
        return self._trace.nodes[at].value

    def move(self, op: Op, loop: Node, operands: list[int]) -> int:
        dtype = self._trace.nodes[operands[-1]].dtype
        return self.compute(Node(op, (), dtype, loop.place), operands)[0]

    def compute(self, node: Node, operands: list[int]) -> list[int]:
        op, arrays = node.op, list(map(self._value, operands))
        if not op.is_on_arrays:
            raise NotImplementedError(
                f"opdiff cannot follow {op.name} at {node.place.line}, which is not on arrays"
            )
        if not node.dtype:  # Such as a print.
            return []
        if op.role is Role.COMPUTE and not op.only_copies:
            arrays = [
                self._weights.wide(one) if self._trace.is_argument(at) else one
                for at, one in zip(operands, arrays, strict=True)
            ]
        wide, cut = op.wide(arrays), op.cut_on(self._chip)
        values = op.widest(arrays) if wide is None else wide
        inputs = (
            self._with_inner_steps(node, operands, wide[0]) if wide and self._opens_ops else tuple(operands)
        )
        results = []
        for one, value in zip(node.results, values, strict=True):
            format = cut.format if cut and cut.products == 1 and one.dtype == "float32" else one.dtype
            roundoff = roundoff_of(format) if wide is None else op.roundoff
            fields = op, inputs, one.dtype, one.place, one.name, one.result
            results.append(TracedNode(*fields, value=value, format=format, roundoff=roundoff))
        results[0].siblings = tuple(results[1:])
        self.places.update(zip(node.results, added := list(map(self._add, results)), strict=True))
        return added

    def _with_inner_steps(self, node: Node, operands: list[int], result: Array) -> tuple[int, ...]:
        """The node's inputs and the last of its inner steps, which a fused op keeps in float32 at least."""
        inputs, dtype = tuple(operands), "float64" if node.dtype == "float64" else "float32"
        for name, value in node.op.inner_steps(list(map(self._value, operands)), result):
            op = Function(f"{node.op.name}: {name}", function=partial(_inner_step, node.op, name))
            inputs = (
                *operands,
                self._add(
                    TracedNode(op, inputs, dtype, node.place, value=value, format=dtype, is_inner=True)
                ),
            )
        return inputs

    def _add(self, node: TracedNode) -> int:
        limits, nodes = self._limits, self._trace.nodes
        others = (self._shared[at] for at in self._index.find(node.value)) if _is_worth_sharing(node) else ()
        same = (one for one in others if one.shape == node.value.shape and is_same(node.value, one))
        node.value = next(same, node.value)
        self._bytes += 0 if _is_view(node) else node.value.nbytes
        if len(nodes) >= limits.cases:
            raise Refusal(
                f"it has more than {limits.cases} values. Use smaller inputs, or raise limits.cases."
            )
        if self._bytes > limits.model_bytes:
            raise Refusal(
                f"its weights and values take more than {limits.model_bytes} bytes. "
                "Use smaller inputs, or raise limits.model_bytes."
            )
        nodes.append(node)
        return len(nodes) - 1


def _is_view(node: TracedNode) -> bool:
    """A move of several operands, such as a cache that grows, takes memory of its own."""
    return node.role is Role.MOVE and not node.inputs[1:]


def _is_worth_sharing(node: TracedNode) -> bool:
    is_own = node.role is Role.COMPUTE or node.inputs[1:]
    return bool(is_own) and node.value.nbytes >= _LEAST_SHARED and node.value.dtype == np.float64


def _inner_step(op: Op, name: str, *operands: Array) -> Array:
    return dict(op.inner_steps(operands, op.widest(operands)[0]))[name]


def roundoff_of(format: str) -> float:
    """The unit roundoff of a dtype or of TF32. An integer has none."""
    if format == "tf32":
        return 2.0**-11
    return DTYPES[format].roundoff if format in DTYPES and DTYPES[format].is_inexact else 0.0
