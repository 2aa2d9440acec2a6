"""Finding a value of a few numbers, such as a norm or a table of slopes, with which the port would agree.

No edit need be known. If some values of its numbers make many more outputs right, the mistake is on the way
to it. The numbers are found by Gauss-Newton steps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Editor, Rule, Values
from opdiff.checks.port.trials import CLOSED, NO_FIT, Trials
from opdiff.graph import Role, is_float
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.values import MASKED, numbers, scale_of

_BUDGET = 30_000
_MOST_UNKNOWNS, _MOST_STEPS = 48, 12
_OUTPUTS_EACH, _SPARE_OUTPUTS = 2, 4
"""With fewer wrong outputs for each unknown, and so many besides, some numbers would fit by chance."""
_PROMISING = 0.7
"""A step must promise to leave at most this share of the gap."""
_DIFFERENCE, _LEAST_SLOPE = 1e-7, 1e-5
_MOST_SAMPLES = 2048


class Unknown(NamedTuple):
    nodes: Sequence[int]
    """One op in each of its rounds."""
    operand: int | None
    """Which of its operands is unknown, for this op alone. None stands for its result."""


class Fit(NamedTuple):
    unknown: Unknown
    ours: Array
    wanted: Array


class Fitter:
    def __init__(self, frontier: Frontier) -> None:
        self._frontier, self._port, self._trials = frontier, frontier.port, Trials(frontier, _BUDGET)
        self._editor = Editor(frontier.port, frontier.original)
        wrong = sum(int(frontier.wrong(pair).sum()) for pair in frontier.pairs)
        self._most = min(_MOST_UNKNOWNS, (wrong - _SPARE_OUTPUTS) // _OUTPUTS_EACH)

    def smallest(self) -> Fit | None:
        """The one with the fewest unknowns, and of those the earliest."""
        for unknown in sorted(self._unknowns(), key=self._rank):
            if not 0 < (ours := self._numbers(unknown)).size <= self._most:
                continue
            try:
                wanted = self._solved(partial(self._misses, unknown), ours)
            except NO_FIT:
                continue
            # Positions can always be bent to make up for a wrong frequency, but not into round numbers.
            if wanted is not None and ((ours % 1).any() or ours.size == 1 or _is_round(wanted)):
                return Fit(unknown, ours, wanted)
        return None

    def _unknowns(self) -> Iterator[Unknown]:
        frontier, port, rounds = self._frontier, self._port, defaultdict(list)
        for at in port.ancestors(port.ends):
            rounds[port.site_of(at)].append(at)
        for site in dict.fromkeys(port.site_of(at) for at in sorted({*frontier.suspects, *frontier.depths})):
            node = port.nodes[(nodes := rounds[site])[0]]
            # A line that the original runs too can only have been given other positions or numbers.
            is_shared = node.place.line in frontier.their_lines
            if node.is_inner or not node.place.stack or (is_shared and nodes[0] in frontier.data):
                continue
            if self._is_free(nodes[0]) and not all(map(frontier.is_right, nodes)):
                yield Unknown(nodes, None)
                # The last term of a running sum can make up for all the others.
                yield from [Unknown(nodes[-1:], None)] if nodes[1:] and node.op.name == "add" else []
            count = min(len(port.nodes[at].inputs) for at in nodes)
            for which, one in (
                enumerate(node.inputs[:count]) if node.role is Role.COMPUTE and not is_shared else ()
            ):
                if self._is_free(one) and port.nodes[one].value.size < node.value.size:
                    yield Unknown(nodes, which)

    def _is_free(self, at: int) -> bool:
        value = self._port.nodes[at].value
        is_small = is_float(value) and value.dtype.kind != "c" and value.size <= self._most
        return is_small and bool(((value > MASKED) & (value < np.inf)).all())

    def _rank(self, unknown: Unknown) -> tuple[int, bool, bool, int]:
        """What was computed is likelier to be wrong than what was written or given."""
        node = self._port.nodes[unknown.nodes[0]]
        is_given = node.role is Role.LITERAL or (
            node.role is Role.MOVE and self._port.is_argument(unknown.nodes[0])
        )
        return (
            sum(one.size for one in self._values(unknown)),
            unknown.operand is not None,
            is_given,
            unknown.nodes[0],
        )

    def _values(self, unknown: Unknown) -> list[Array]:
        nodes, which = self._port.nodes, unknown.operand
        return [nodes[at if which is None else nodes[at].inputs[which]].value for at in unknown.nodes]

    def _numbers(self, unknown: Unknown) -> Array:
        return np.concatenate([numbers(one).ravel() for one in self._values(unknown)])

    def _misses(self, unknown: Unknown, guess: Array) -> Array:
        """How far the outputs are off with these numbers. Those that agreed must stay as they are."""
        values, rules = self._values(unknown), dict[int, Rule]()
        parts = np.split(guess, np.cumsum([one.size for one in values])[:-1])
        for at, old, part in zip(unknown.nodes, values, parts, strict=True):
            given = partial(_given, part.reshape(old.shape))
            rules[at] = given if unknown.operand is None else self._editor.of_operand(unknown.operand, given)
        outputs, frontier = self._trials.outputs(rules), self._frontier
        differing = {one.ours for one in frontier.pairs}
        pairs = [one.aligned(outputs, frontier.original.wide_outputs) for one in frontier.pairs]
        pairs += [
            one
            for at, one in enumerate(zip(outputs, self._port.wide_outputs, strict=True))
            if at not in differing
        ]
        return np.concatenate([_relative(*pair) for pair in pairs])

    def _solved(self, misses: Callable[[Array], Array], start: Array) -> Array | None:
        if self._trials.is_spent:
            return None
        before, guess, now = self._trials.spent, start, misses(start)
        goal, size = CLOSED * np.linalg.norm(now) / 100, scale_of(start) or 1.0
        for _ in range(_MOST_STEPS):
            if self._trials.spent + (self._trials.spent - before) * guess.size > _BUDGET:
                return None
            steps = _DIFFERENCE * np.maximum(np.abs(guess), size)
            slopes = np.stack([misses(guess + one) - now for one in np.diag(steps)], 1) / steps
            step = np.linalg.lstsq(slopes, -now, _LEAST_SLOPE)[0]
            if not np.linalg.norm(now + slopes @ step) < _PROMISING * np.linalg.norm(now):
                return None
            for part in (1, 0.5, 0.25, 0.1):
                before = self._trials.spent
                if np.linalg.norm(then := misses(guess + part * step)) < np.linalg.norm(now):
                    break
            else:
                return None
            guess, now = guess + part * step, then
            if np.linalg.norm(now) <= goal:
                return guess
        return None


def _given(value: Array, *_: Array | int | Values) -> Array:
    return value


def _relative(ours: Array, theirs: Array) -> Array:
    ours, theirs = (numbers(one.flat[:: one.size // _MOST_SAMPLES | 1]).real for one in (ours, theirs))
    is_ordinary = (theirs > MASKED) & (theirs < np.inf)
    return np.nan_to_num(
        (ours - theirs)[is_ordinary] / (scale_of(theirs) or 1), nan=1e9, posinf=1e9, neginf=-1e9
    )


def _is_round(values: Array) -> bool:
    return bool(np.allclose(values, np.round(values, 3), 0, 1e-5))
