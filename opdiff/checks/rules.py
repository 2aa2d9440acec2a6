"""Holding the derivative rule of each call to that call's own values, on the operands that it got."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opdiff.cases import Array
from opdiff.checks.run import Run
from opdiff.checks.slopes import Mismatch, aside, is_real, mismatch
from opdiff.errors import first_line
from opdiff.graph import Call, Graph, Maker, Node, Op, ShadowRun, Slopes, Value, roundoff_of

_STEP, _ASIDE, _LARGE_COTANGENT = 1e-6, 1e-3, 2.0**12
_MOST_CALLS = 4
"""Of one function at one line, so many calls are checked, and then each power of two."""
_VARIES = "varies"
"""The mark of a value that has a derivative by the arguments."""


def tolerance_of(nodes: Iterable[Node]) -> float:
    """A rule's constants are rounded to the dtype in which it was traced."""
    return max([1e-4, *(4 * roundoff_of(one.dtype) for one in nodes if one.inputs)])


@dataclass
class Rule:
    """One function as one line calls it."""

    maker: Maker
    ops: set[Op] = field(default_factory=set)
    worst: Mismatch | None = None
    calls: int = 0
    unchecked: str = ""
    """Why one of its calls could not be checked."""


def rules_of(run: Run, is_checked: Callable[[Op], bool]) -> list[Rule]:
    """The rules of the ops that `is_checked` picks, where the arguments reach the outputs through them."""
    checking = _Checking(run, is_checked)
    varies = [at >= run.graph.held and is_real(one.real) for at, one in enumerate(run.operands)]
    checking.run(
        run.graph,
        [one.marked(_VARIES) if is_so else one for one, is_so in zip(run.operands, varies, strict=True)],
    )
    return list(checking.rules.values())


class _Checking(ShadowRun):
    def __init__(self, run: Run, is_checked: Callable[[Op], bool]) -> None:
        super().__init__()
        self._program, self._is_checked, self._depth = run.graph.program, is_checked, 0
        self._slopes: dict[Any, Slopes] = {}
        self.rules: dict[tuple[str, str], Rule] = {}

    def apply(self, node: Node, operands: list[Value]) -> list[Value]:
        # Within a call that has a rule of its own, no other rule is used.
        has_rule = isinstance(node.op, Call) and node.op.has_rule
        self._depth += has_rule
        values = super().apply(node, operands)
        self._depth -= has_rule
        if not self._depth and any(one.is_live for one in node.results) and self._is_checked(node.op):
            self._check(node, operands, [one.real for one in values if is_real(one.real)])
        stops = node.op.stops_gradient and not self._depth
        return [one.unmarked(_VARIES) if stops or not is_real(one.real) else one for one in values]

    def _check(self, node: Node, operands: Sequence[Value], results: Sequence[Array]) -> None:
        op = node.op.whole if isinstance(node.op, Call) else node.op
        moving = tuple(at for at, one in enumerate(operands) if one.has(_VARIES) and is_real(one.real))
        if not (moving and results and op.is_on_arrays):
            return
        place = replace(node.place, rounds=self.rounds)
        maker = Maker(node.op.name, len(self.rules) + 1, place, results[0].dtype.name, results[0].shape)
        rule = self.rules.setdefault((place.line, maker.op), Rule(maker))
        rule.ops.add(op)
        rule.calls += 1
        if rule.calls > _MOST_CALLS and rule.calls.bit_count() > 1:
            return
        try:
            measured = self._measured(
                op, [one.real for one in operands], moving, tolerance_of(Graph([node]).walk())
            )
        except Exception as error:  # Its body and its rule may call any code of the user's.
            rule.unchecked = first_line(error)
            return
        if not measured:
            rule.unchecked = "around its operands it is not finite, or its values are nowhere smooth"
        rule.worst = max(filter(None, [rule.worst, *measured]), key=lambda one: one.error, default=None)

    def _measured(
        self, op: Op, reals: list[Any], moving: tuple[int, ...], tolerance: float
    ) -> list[Mismatch]:
        """The mismatches at these operands, or else beside them, as where all of them lie on a kink."""
        assert self._program is not None
        if (op, moving) not in self._slopes:
            self._slopes[op, moving] = self._program.slopes(op, reals, moving)

        def at(point: list[Any]) -> list[Mismatch]:
            gains = 1, _LARGE_COTANGENT
            return list(
                filter(
                    None, (mismatch(self._slopes[op, moving], point, _STEP, tolerance, one) for one in gains)
                )
            )

        return at(reals) or at(aside(reals, moving, _ASIDE))
