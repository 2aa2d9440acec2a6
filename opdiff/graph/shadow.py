"""Running a graph one op at a time in its real dtypes, with each op repeated in float64 beside it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.graph.control import Call
from opdiff.graph.graph import Graph, Node
from opdiff.graph.interpreter import Interpreter
from opdiff.graph.loops import LoopWatch
from opdiff.graph.op import Given, Op, is_float, widened
from opdiff.graph.primitives.residuals import is_users_choice, with_real_choices
from opdiff.graph.spill import release_stowed, stowed
from opdiff.graph.step import SUMS, Step
from opdiff.graph.value import History, Value, is_other_choice


class ShadowRun(Interpreter[Value]):
    """A check that only looks passes `observe`. One that changes values overrides `evaluate`.

    Indices and booleans keep their real values, so that the shadow takes the same elements and branches.
    """

    stays_inside = False
    """Whether it goes on with what a kernel's body gave op by op, and does not run the kernel."""

    def __init__(self, observe: Callable[[Step], None] = lambda _: None) -> None:
        self.observe = observe
        self.steps = 0
        self.sums: Counter[str] = Counter()
        """How many sums each line has made."""
        self.restarts: set[str] = set()
        """The ops after which the shadow had to start anew from the real values."""
        self.choices: dict[str, Step] = {}
        """By line, the first step whose indices or booleans are not those of float64."""
        self.loops: dict[Graph, LoopWatch] = defaultdict(LoopWatch)
        """By the body of each loop."""

    def array(self, value: Value) -> Array:
        return np.asarray(value.real)

    def given(self, node: Node) -> Value:
        """The value of an argument, a table or a literal."""
        op = node.op
        assert isinstance(op, Given)
        is_exact = op.exact is None or np.array_equal(op.value, op.exact, equal_nan=True)
        return Value(op.value) if is_exact else Value.of(op.value, op.exact, History())

    def arguments(self, graph: Graph) -> list[Value]:
        return [self.given(graph.nodes[at]) for at in graph.parameters]

    def compute(self, node: Node, operands: list[Value]) -> list[Value]:
        return [self.given(node)] if isinstance(node.op, Given) else self._step(node, node.op, operands)

    def apply(self, node: Node, operands: list[Value]) -> list[Value]:
        results = super().apply(node, operands)
        if isinstance(node.op, Call) and node.op.is_kernel and not self.stays_inside:
            return self._step(node, node.op.whole, operands, results)
        return results

    def _step(self, node: Node, op: Op, operands: list[Value], inside: Sequence[Value] = ()) -> list[Value]:
        self.steps += 1
        place = replace(node.place, rounds=self.rounds) if self.rounds else node.place
        step = Step(node, op, self.steps, place, operands, inside=inside)
        if inside:  # The lines of its body answer for its errors.
            pairs = zip(op.real(step.reals), inside, strict=True)
            step.results = [
                replace(Value.of(real, its.best, its.history), history=its.history, maker=its.maker)
                for real, its in pairs
            ]
        elif op.is_on_arrays and node.dtype:
            step.results = self.evaluate(step)
        else:
            step.results = list(map(Value, op.real(step.reals)))
            self.restarts.update(op.name for one in step.outputs if is_float(one))
        self.observe(step)
        release_stowed()
        return list(step.results)

    def evaluate(self, step: Step) -> Sequence[Value]:
        """The results of a step on arrays."""
        reals, history = step.op.real(step.reals), History.of(step.operands)
        release_stowed()
        is_exact = all(one.shadow is None for one in step.operands)
        if is_exact and step.op.only_picks:  # Such as a transposed weight, which is soon used and freed.
            return [Value.of(real, None, history) for real in reals]
        reals = list(map(stowed, reals))
        self.sums[step.place.line] += step.op.name in SUMS and is_float(reals[0])
        shadows = list(map(stowed, map(widened, self.shadows(step, reals))))
        values = [Value.of(real, shadow, history) for real, shadow in zip(reals, shadows, strict=True)]
        # An op such as reduce_precision rounds to a format that its result's array does not have.
        dtype = DTYPES[step.node.dtype] if step.op.is_cast else None
        return [
            one if one.shadow is None else one.credited(step.inherited, step.answering_for(one.real), dtype)
            for one in values
        ]

    def shadows(self, step: Step, reals: Sequence[Array]) -> Sequence[Any]:
        """The step's results in float64, with None for each whose shadow is its real value."""
        has_floats = any(map(is_float, reals))
        # A choice between arguments and literals is made as its author sees them, in their own dtype.
        if not (has_floats or any(one.maker for one in step.operands)):
            return [None] * len(reals)
        bests = [one.best for one in step.operands]
        if (wide := step.op.wide(bests)) is None:
            self.restarts.update([step.op.name] if has_floats else [])
            return [None] * len(reals)
        if is_users_choice(step.op.name) and any(map(is_other_choice, reals, wide)):
            step.chosen = wide
            if step.is_live:
                self.choices.setdefault(step.place.line, step)
        kept = with_real_choices(step.op.name, step.op.params, bests, reals, wide)
        self.restarts.update(step.op.name for one in kept if one is None)
        return [one if is_float(real) else None for real, one in zip(reals, kept, strict=True)]

    def move(self, op: Op, loop: Node, operands: list[Value]) -> Value:
        (real,), latest = op.real([one.real for one in operands]), operands[-1]
        is_exact = all(one.shadow is None for one in operands)
        shadow = None if is_exact else op.widest([one.best for one in operands])[0]
        if not operands[1:]:  # A row is not measured anew, since a loop may have millions.
            return replace(latest, real=real, shadow=shadow)
        return replace(Value.of(real, shadow, History.of(operands)), maker=latest.maker)

    def round(self, loop: Node, body: Graph, arguments: list[Value]) -> list[Value]:
        watch = self.loops[body]
        watch.loop, watch.rounds = loop, watch.rounds + 1
        may_run_whole = body.whole and not (body.whole.has_effects or self.opens_round(watch))
        if may_run_whole and (results := self.whole_round(body, arguments)) is not None:
            return results
        results = self.run(body, arguments)
        watch.opened, watch.makers = watch.opened + 1, [one.maker for one in results]
        return results

    def opens_round(self, watch: LoopWatch) -> bool:
        """Whether this round is run op by op, whatever it gives."""
        return watch.is_due(self.rounds[-1])

    def whole_round(self, body: Graph, arguments: list[Value]) -> list[Value] | None:
        """The results of a round as one program, or None if it has to be run op by op after all."""
        results = self.loops[body].in_one_program(body, arguments)
        return None if self.loops[body].stands_out(body, arguments, results) else results
