"""What to say of a place where the port departs: its line in each program, and what differs there."""

import linecache
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.loading import is_installed
from opdiff.model.source import source_of, users_frame
from opdiff.port import wiring
from opdiff.port.cures import cure_of, other_paddings
from opdiff.port.matching import Matching
from opdiff.port.pairing import Pair
from opdiff.port.stretch import Explanation, Stretch
from opdiff.port.trace import Node, Role, Trace
from opdiff.port.values import is_telling

_NUMBER = re.compile(r"(?<![\w.])\d+(?:_\d+)*\.?\d*(?:[eE][-+]?\d+)?")


@dataclass(eq=False)
class Slip:
    ours: int
    theirs: int | None
    source: str
    reason: str
    """A key of `report.slips.SENTENCES`, which takes the `facts`."""
    facts: dict[str, Any] = field(default_factory=dict)
    values: tuple[Array, Array] | None = None
    """Ours and theirs where they were compared, in our layout."""
    lines: set[str] = field(default_factory=set)
    """All of its stretch's."""
    arguments: dict[str, None] = field(default_factory=dict)
    """The paths of all arguments that are wrong in this way on this line."""
    stacks: set[tuple[str, ...]] = field(default_factory=set)
    """Of all the places that have it."""
    places: int = 0
    share: float | None = None
    is_last: bool = False
    """Nothing after it matches again."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.source, self.reason


def describe(stretch: Stretch) -> Slip:
    port, original = stretch.matching.port, stretch.matching.original
    found = next(filter(None, (_tried(explain, stretch) for explain in _EXPLANATIONS)), None) or _unexplained(
        stretch
    )
    ours, theirs = port.with_a_line(found.node), original.with_a_line(_their_node(stretch, found.reason))
    unpaired = [at for at in stretch.their_unmatched if at in stretch.matching.arguments.their_rest]
    facts = {**found.facts, "lacking": [] if "argument" in found.facts else _names(original, unpaired)}
    lines = {source_of(node.stack) for node in stretch.unmatched.values() if node.inputs}
    source = _line_of(port.nodes[ours], found)
    return Slip(ours, theirs, source, found.reason, facts, (stretch.value, stretch.wanted), lines)


def _tried(explain: Callable[[Stretch], Explanation | None], stretch: Stretch) -> Explanation | None:
    try:
        return explain(stretch)
    except (TypeError, ValueError, IndexError):
        traceback.print_exc()  # A slip stands whether or not a changed program can run.
        return None


def _their_node(stretch: Stretch, reason: str) -> int:
    drawn = [at for at, node in stretch.their_unmatched.items() if node.is_random]
    computed = [at for at, node in stretch.their_unmatched.items() if node.counts]
    if drawn or not computed:
        return drawn[0] if drawn else stretch.theirs[-1]
    return computed[0] if reason == "missing step" else computed[-1]


def _names(trace: Trace, arguments: list[int]) -> list[str]:
    return [trace.nodes[at].name for at in arguments if trace.nodes[at].name]


def _line_of(node: Node, found: Explanation) -> str:
    """A wrong number may be written where a helper is called, and not in the helper."""
    for frame in node.stack if found.reason in ("epsilon", "number") else ():
        file, _, line = (source := source_of([frame])).rpartition(":")
        code = linecache.getline(file, int(line)).partition("#")[0]
        is_users = source == source_of([frame, *node.stack])
        if (
            is_users
            and np.isclose(list(map(float, _NUMBER.findall(code))), abs(found.facts["ours"]), 1e-6, 0).any()
        ):
            return source
    return source_of(node.stack)


def blame_the_caller(port: Trace, slip: Slip) -> None:
    """A helper that is right for its other callers was given the wrong operands by this one."""
    stack = port.nodes[slip.ours].stack
    if slip.reason not in ("other operand", "other weights", "exchanged") or not stack:
        return
    stacks = {node.stack for node in port.nodes}
    for depth in range(stack.index(users_frame(stack)) + 1, len(stack)):
        is_only_caller = all(one[: depth + 1] == stack[: depth + 1] for one in slip.stacks)
        has_others = any(
            one[:depth] == stack[:depth] and one[: depth + 1] != stack[: depth + 1] for one in stacks
        )
        if not (is_only_caller and has_others) or is_installed(stack[depth]):
            return
        slip.source = source_of(stack[depth:])


def _random(stretch: Stretch) -> Explanation | None:
    ours = [at for at, node in stretch.unmatched.items() if node.is_random]
    theirs = any(node.is_random for node in stretch.their_unmatched.values())
    if not (ours or theirs):
        return None
    return Explanation(ours[0] if ours else stretch.end, "random", _who_draws(bool(ours), theirs))


def _who_draws(port: bool, original: bool) -> dict[str, Any]:
    return {"sides": "both" if port and original else "port" if port else "original"}


def _unexplained(stretch: Stretch) -> Explanation:
    matching = stretch.matching
    starts = {twin for at in stretch.ours for twin in matching.twins.get(at, ())}
    is_extra = matching.original.origin(stretch.theirs[-1]) in starts and is_telling(stretch.value)
    first, last = matching.port.source(stretch.first), matching.port.source(stretch.end)
    reason = (
        "extra step"
        if is_extra
        else {"b": "other mask", "i": "other indices"}.get(stretch.value.dtype.kind, "differs")
    )
    calls = [node.call for node in stretch.their_unmatched.values() if node.counts and node.call]
    return Explanation(
        stretch.first, reason, {"last": "" if last == first else last, "calls": list(dict.fromkeys(calls))}
    )


_EXPLANATIONS = (
    _random,
    wiring.wrong_argument,
    wiring.exchanged,
    wiring.rearranged,
    wiring.missing_step,
    cure_of,
    wiring.reshaped,
    wiring.other_weights,
)
"""The first that fits is taken."""


def at_output(matching: Matching, pair: Pair, reason: str, values: tuple[Array, Array] | None) -> Slip:
    ours, theirs = matching.port.outputs[pair.ours], matching.original.outputs[pair.theirs]
    facts = {
        "ours": ours.name,
        "theirs": theirs.name,
        "shapes": [str(ours.real.shape), str(theirs.real.shape)],
    }
    return Slip(ours.node, theirs.node, matching.port.source(ours.node), reason, facts, values, places=1)


def unresolved(matching: Matching, output: int) -> Slip:
    """The first unmatched value on the longest way to an output, where no substitution has helped."""
    port, original, at = matching.port, matching.original, output
    while unmatched := [one for one in port.nodes[at].inputs if matching.depth[one]]:
        at = max(unmatched, key=matching.depth.__getitem__)
    before = port.ancestors([at], lambda one: one not in matching.twins)
    theirs = _next_in_original(matching, before)
    their_before = (
        [] if theirs is None else original.ancestors([theirs], lambda one: one not in matching.covered)
    )
    draws = (
        any(port.nodes[one].is_random for one in before),
        any(original.nodes[one].is_random for one in their_before),
    )
    strangers = _names(port, [one for one in before if one in matching.arguments.our_rest])
    reason, facts = ("random", _who_draws(*draws)) if any(draws) else ("unresolved", {"strangers": strangers})
    for padding, function in other_paddings(port, at):
        if twins := matching.find(function(*(port.nodes[one].value for one in port.nodes[at].inputs))):
            reason, facts, theirs = "padding", padding, twins[0]
            break
    at = port.with_a_line(at)
    return Slip(at, theirs, port.source(at), reason, facts, is_last=True)


def _next_in_original(matching: Matching, places: list[int]) -> int | None:
    """The first unmatched step that reads these values of the port, if possible after the latest of them."""
    starts = [twin for one in places for twin in matching.twins.get(one, ())]
    readers = [one for twin in starts for one in _computed_readers(matching.original, twin)]
    unmatched = [one for one in readers if one not in matching.covered]
    return min(unmatched, key=lambda one: (one < max(starts), one), default=None)


def _computed_readers(trace: Trace, at: int) -> list[int]:
    found = []
    for later in trace.consumers[at]:
        found += _computed_readers(trace, later) if trace.nodes[later].role is Role.MOVE else [later]
    return found
