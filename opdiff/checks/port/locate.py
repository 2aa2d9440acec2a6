"""Finding the one edit that mends a port, and otherwise the likeliest line at its frontier."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.culprits import likeliest, maker_of, own_line
from opdiff.checks.port.edits import EDITS, Kind
from opdiff.checks.port.edits.editor import Editor, Rule
from opdiff.checks.port.edits.numbers import Number, name_of, numbers_of, others_for
from opdiff.checks.port.fitting import Fitter
from opdiff.checks.port.mistake import Mistake
from opdiff.checks.port.python_lines import passing_line, python_line, trace_number
from opdiff.checks.port.remedies import root_of, shortest
from opdiff.checks.port.trials import CLOSED, NO_FIT, Trials
from opdiff.graph import Role, is_float
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.values import agree

_BUDGET = 40_000
_SMALL = 3000
"""Up to this many nodes, a trial edits the earlier rounds too, which rules out most edits at once."""
_CONVINCING = 8
"""So many values that come right are no accident."""
_TELLING = ("function", "setting", "number")
"""Any other edit may make values right by just repeating some that the original has."""
_MOST_NUMBERS = 24


class Trial(NamedTuple):
    node: int
    """The node whose line is edited."""
    reason: str
    facts: Mapping[str, Any]
    rules: Mapping[int, Rule]
    """For each of the line's rounds."""
    is_by_round: bool = False
    operand: int | None = None


class Locator:
    def __init__(self, frontier: Frontier, hint: str = "") -> None:
        """Among edits of one kind, those on the line `hint` come first."""
        self._hint = hint
        self._frontier, self._port, self._original = frontier, frontier.port, frontier.original
        self._editor, self._runs = Editor(self._port, self._original), Trials(frontier, _BUDGET)
        self._suspects = set(frontier.suspects)
        is_small = len(frontier.relevant) <= _SMALL
        nodes = frontier.relevant if is_small else frontier.suspects
        self._near = [
            at
            for at in nodes
            if at <= frontier.window[-1] and (at in self._suspects or at not in frontier.depths)
        ]
        """The nodes that a trial runs."""
        self._gap = gap(frontier.pairs, self._port.wide_outputs, self._original.wide_outputs) or 0.0

    def edited(self) -> Mistake | None:
        """The first edit that closes the gap, or else the one that does most for the first wrong values."""
        best, most = None, (False, _CONVINCING - 1)
        for trial in self._trials():
            if self._runs.is_spent:
                break
            forms = [trial.rules, *([self._last_round(trial.rules)] if trial.is_by_round else [])]
            for rules in (one for at, one in enumerate(forms) if one and (not at or one != forms[0])):
                if (gained := self._gained(rules)) < 2:
                    continue
                closes_all, closes_first = self._closes(rules)
                if closes_all:
                    return self._mistake(trial, is_whole=True)
                if (closes_first, gained) > most and (trial.is_by_round or trial.reason in _TELLING):
                    best, most = trial, (closes_first, gained)
            if most[0] and best and trial.node != best.node and self._runs.spent > _BUDGET / 4:
                break
        return best and self._mistake(best, is_whole=False)

    # What to try.

    def _trials(self) -> Iterator[Trial]:
        """Those on the port's own lines come first. The original runs the others too, and is right."""
        every = sorted(
            numbers_of(self._port, self._suspects), key=lambda one: self._rank(self._first_use(one))
        )
        for is_shared in (False, True):
            groups = [one for one in self._groups if self._is_shared(one[0]) == is_shared]
            numbers = [one for one in every if self._is_shared(self._first_use(one)) == is_shared][
                :_MOST_NUMBERS
            ]
            first, *others = EDITS
            yield from _of_kinds(self._editor, groups, first)
            for number in numbers:
                for other in others_for(number.value, self._original.scalars):
                    yield from self._with_number(number, other)
            for kinds in others:
                yield from _of_kinds(self._editor, groups, kinds)
            for number in numbers if self._frontier.source in self._near else ():
                yield from self._fitted(number)

    @cached_property
    def _groups(self) -> list[tuple[int, list[int]]]:
        """Each suspect op with its other rounds: for one caller, for all, and all such ops of its line."""
        port, groups = self._port, defaultdict(list)

        def keys(at: int) -> list[tuple[Any, ...]]:
            stack, name, count = port.sites[at]
            line = stack[:1], port.nodes[at].place.is_backward
            keys = [port.sites[at], (line, name, count), (line, name)]
            return keys[: 1 if not stack else 2 if port.nodes[at].role is Role.LITERAL else 3]

        for at in port.ancestors(port.ends):
            for key in keys(at):
                groups[key].append(at)
        found: dict[tuple[int, ...], int] = {}
        for at in sorted(self._suspects, key=self._rank):
            for key in (
                keys(at) if port.nodes[at].role is not Role.ARGUMENT and not port.nodes[at].is_inner else ()
            ):
                found.setdefault(tuple(groups[key]), at)
        return [(at, list(instances)) for instances, at in found.items()]

    def _first_use(self, number: Number) -> int:
        return min((one.node for one in number.uses if one.node in self._suspects), key=self._rank)

    def _with_number(self, number: Number, other: float) -> Iterator[Trial]:
        try:
            rules = number.rules(self._editor, other)
        except NO_FIT:
            return
        name = name_of(number.value, [self._port.nodes[one.node].place.stack for one in number.uses])
        facts = {"ours": number.value, "theirs": other, "name": name or number.uses[0].setting}
        if other != number.value:
            yield Trial(self._first_use(number), "number", facts, rules)

    def _fitted(self, number: Number) -> Iterator[Trial]:
        pair, port = self._frontier.pair, self._port
        wanted = pair.aligned(port.wide_outputs, self._original.wide_outputs)[1]
        place, end = self._frontier.wrong(pair).argmax(), port.ends[pair.ours]
        if len(among := port.ancestors([end])) > _SMALL or not is_float(wanted):
            return

        def miss(other: float) -> float:
            try:
                value = dict(self._runs.run(number.rules(self._editor, other), among)).get(
                    end, port.nodes[end].value
                )
            except NO_FIT:
                return np.nan
            return float((value[pair.our_part].flat[place] - wanted.flat[place]).real)

        if np.isfinite(root := root_of(miss, number.value, 8)):
            # Some number fits any one value, so it has to be a short one.
            yield from self._with_number(number, shortest(root))

    def _is_shared(self, at: int) -> bool:
        return self._port.source(at) in self._frontier.their_lines

    def _rank(self, at: int) -> tuple[bool, bool, int]:
        """A value that is right, or has led to one, comes last."""
        return (
            self._port.source(at) != self._hint,
            at in self._frontier.cleared and at in self._frontier.data,
            at,
        )

    # Trying it.

    def _gained(self, rules: Mapping[int, Rule]) -> int:
        """How many values of the window come right. None count if one that was right no longer is."""
        frontier, gained = self._frontier, 0
        try:
            for at, value in self._runs.run(rules, self._near):
                if not self._port.nodes[at].is_new and at != frontier.source:
                    continue
                # Sorting and looking up a large value costs several ops on it.
                self._runs.charge(16 * value.nbytes)
                if at in frontier.depths:
                    gained += frontier.would_be_right(at, value) * (2 if at == frontier.source else 1)
                elif at in frontier.data and frontier.is_right(at) and not frontier.would_be_right(at, value):
                    return 0
        except NO_FIT:
            return 0
        return gained

    def _last_round(self, rules: Mapping[int, Rule]) -> Mapping[int, Rule]:
        """Only the instances that no right value depends on."""
        return {
            at: rule
            for at, rule in rules.items()
            if at in self._suspects and at not in self._frontier.cleared
        }

    def _closes(self, rules: Mapping[int, Rule]) -> tuple[bool, bool]:
        """Whether the outputs then agree, and whether their first wrong elements do."""
        port, frontier, theirs = self._port, self._frontier, self._original.wide_outputs
        try:
            outputs = self._runs.outputs(rules)
        except NO_FIT:
            return False, False
        others = set(range(len(outputs))) - {one.ours for one in frontier.pairs}
        keeps_others = all(agree(outputs[at], port.wide_outputs[at], tolerance=CLOSED) for at in others)
        ours, wanted = (one[frontier.first_wrong] for one in frontier.pair.aligned(outputs, theirs))
        left = gap(frontier.pairs, outputs, theirs) or 0.0
        return keeps_others and left <= CLOSED * min(self._gap, 1), agree(
            ours, wanted, tolerance=CLOSED * min(self._gap, 1)
        )

    # What to say.

    def _mistake(self, trial: Trial, is_whole: bool) -> Mistake:
        at = (
            self._passed_by(trial.node)
            if trial.reason in ("element order", "operand arranged")
            else trial.node
        )
        if trial.operand is not None:
            at = (
                maker_of(self._frontier, self._port.nodes[trial.node].inputs[trial.operand], trial.node) or at
            )
        mistake = self._at(at, trial.reason, {**trial.facts, "is_partial": not is_whole})
        mistake.places, mistake.is_last, mistake.share = (
            len(trial.rules),
            not is_whole,
            1.0 if is_whole else None,
        )
        node = self._port.nodes[trial.node]
        is_from_python = node.role is Role.MOVE or not node.inputs
        # A bound that is off by one is more often a `<` for a `<=`.
        is_bound = abs(trial.facts.get("offset", 0)) == 1 and all(
            self._port.nodes[one].value.dtype == bool for one in self._port.consumers[trial.node]
        )
        if is_whole and ("number" in trial.reason or (is_from_python and is_bound)):
            trace_number(self._frontier, mistake)
        elif (is_from_python or "number" in trial.reason) and (trial.is_by_round or not is_whole):
            mistake.source = python_line(self._frontier, mistake.ours)
        return self._at_its_op(mistake)

    def _at_its_op(self, mistake: Mistake) -> Mistake:
        """A number is reported with the op that uses it."""
        if self._port.nodes[mistake.ours].role is Role.LITERAL and self._port.consumers[mistake.ours]:
            mistake.ours = self._port.consumers[mistake.ours][0]
        return mistake

    def _passed_by(self, at: int) -> int:
        """A mask or a table that a helper gets in the wrong order was arranged so by its caller."""
        nodes, earlier = self._port.nodes, at
        while (
            nodes[earlier].role is Role.MOVE
            and len(nodes[earlier].inputs) == 1
            and earlier not in self._frontier.data
        ):
            earlier = nodes[earlier].inputs[0]
            if 0 < len(nodes[earlier].place.stack) < len(nodes[at].place.stack):
                return earlier
        return at

    def fitted(self) -> Mistake | None:
        """Where other numbers in one small value close the gap."""
        if not (fit := Fitter(self._frontier).smallest()):
            return None
        worst, node = np.abs(fit.ours - fit.wanted).argmax(), fit.unknown.nodes[0]
        count = int((~np.isclose(fit.ours, fit.wanted, 1e-4, 0)).sum())
        facts = {"ours": fit.ours[worst].item(), "theirs": fit.wanted[worst].item(), "count": count}
        facts |= {"op": self._port.nodes[node].op.name, "is_operand": fit.unknown.operand is not None}
        mistake = self._at(own_line(self._frontier, node), "fitted", facts)
        mistake.places, mistake.share = len(fit.unknown.nodes), 1.0
        if self._port.nodes[node].role is Role.LITERAL:
            trace_number(self._frontier, mistake)
        return self._at_its_op(mistake)

    def best(self) -> Mistake | None:
        """What closes the gap comes before what mends only the first wrong values."""
        edited = self.edited()
        return edited if edited and not edited.is_last else self.fitted() or edited

    def likeliest(self) -> Mistake:
        """Where no edit helps."""
        at, reason = likeliest(self._frontier)
        mistake = self._at(at, reason, {"is_guess": True})
        mistake.is_last = True
        if reason != "parts":
            node = self._port.nodes[at]
            takes_positions = node.role is Role.MOVE or node.value.dtype.kind == "i"
            mistake.source = (python_line if takes_positions else passing_line)(self._frontier, mistake.ours)
        return self._at_its_op(mistake)

    def _at(self, at: int, reason: str, facts: Mapping[str, Any]) -> Mistake:
        frontier, port = self._frontier, self._port
        facts = {**facts, **_where_apart(frontier.wrong(frontier.pair)), "tables": self._tables_read(at)}
        values = frontier.pair.aligned(port.wide_outputs, self._original.wide_outputs)
        at = at if port.nodes[at].place.stack else port.with_a_line(at)
        return Mistake(at, frontier.their_next(), port.source(at), reason, facts, values, places=1)

    def _tables_read(self, at: int) -> list[str]:
        """The weights that are looked up at its integers."""
        port, reached, names = self._port, set[int](), list[str]()
        for later in self._frontier.suspects:
            node = port.nodes[later]
            if later != at and reached.isdisjoint(node.inputs):
                continue
            if not is_float(node.value):
                reached.add(later)
            elif node.op.only_copies:
                tables = (
                    one for one in node.inputs if port.is_argument(one) and is_float(port.nodes[one].value)
                )
                names += filter(None, (port.nodes[port.origin(one)].name for one in tables))
        return list(dict.fromkeys(names))


def _of_kinds(
    editor: Editor, groups: Sequence[tuple[int, list[int]]], kinds: Sequence[Kind]
) -> Iterator[Trial]:
    for at, instances in groups:
        for edit in (edit for kind in kinds for edit in kind(editor, at)):
            rules = dict.fromkeys(instances, edit.rule)
            node = at if edit.blames is None else edit.blames
            yield Trial(node, edit.reason, edit.facts, rules, edit.is_by_round, edit.operand)


def _where_apart(wrong: Array) -> dict[str, Any]:
    """The axis along which most of an output is right, with the places on it that are not."""
    others = [tuple(one for one in range(wrong.ndim) if one != axis) for axis in range(wrong.ndim)]
    along = [np.flatnonzero(wrong.any(one)) for one in others]
    axis = min(range(wrong.ndim), key=lambda one: len(along[one]) / wrong.shape[one], default=None)
    if axis is None or len(along[axis]) in (0, wrong.shape[axis]):
        return {}
    is_tail = along[axis][0] + len(along[axis]) == wrong.shape[axis]
    return {
        "apart": {
            "axis": axis,
            "places": along[axis].tolist()[: 1 if is_tail else None],
            "is_tail": bool(is_tail),
        }
    }
