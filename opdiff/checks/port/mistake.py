"""What to say of a place where the port departs: its line in each program, and what differs there."""

import linecache
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port import wiring
from opdiff.checks.port.edits.numbers import name_of
from opdiff.checks.port.remedies import other_paddings, remedy_for
from opdiff.checks.port.segment import Explanation, Segment
from opdiff.graph import Trace, TracedNode, source_of, users_frame
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.values import is_distinctive
from opdiff.loading import is_numerical_library

_NUMBER = re.compile(r"(?<![\w.])\d+(?:_\d+)*\.?\d*(?:[eE][-+]?\d+)?")


@dataclass(eq=False)
class Mistake:
    ours: int
    theirs: int | None
    source: str
    reason: str
    """A key of `report.mistakes.SENTENCES`, which takes the `facts`."""
    facts: dict[str, Any] = field(default_factory=dict)
    values: tuple[Array, Array] | None = None
    """The port's and the original's values where they were compared, in the port's layout."""
    lines: set[str] = field(default_factory=set)
    """The lines of its segment."""
    arguments: dict[str, None] = field(default_factory=dict)
    """The paths of all arguments that are wrong in this way on this line."""
    stacks: set[tuple[str, ...]] = field(default_factory=set)
    """The stack of each place that has it."""
    places: int = 0
    share: float | None = None
    is_last: bool = False
    """Whether nothing after it matches again."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.source, self.reason


def describe(segment: Segment) -> Mistake:
    port, original = segment.matching.port, segment.matching.original
    found = next(filter(None, (_tried(explain, segment) for explain in _EXPLANATIONS)), None) or _unexplained(
        segment
    )
    ours, theirs = port.with_a_line(found.node), original.with_a_line(_their_node(segment, found.reason))
    unpaired = [at for at in segment.their_unmatched if at in segment.matching.arguments.their_rest]
    facts = {**found.facts, "lacking": [] if "argument" in found.facts else _names(original, unpaired)}
    if found.reason == "number":
        facts["name"] = name_of(found.facts["ours"], [port.nodes[ours].place.stack])
    lines = {node.place.line for node in segment.unmatched.values() if node.inputs}
    source = _line_of(port.nodes[ours], found)
    return Mistake(ours, theirs, source, found.reason, facts, (segment.value, segment.wanted), lines)


def _tried(explain: Callable[[Segment], Explanation | None], segment: Segment) -> Explanation | None:
    try:
        return explain(segment)
    except (TypeError, ValueError, IndexError):
        traceback.print_exc()  # A mistake stands whether or not a changed program can run.
        return None


def _their_node(segment: Segment, reason: str) -> int:
    drawn = [at for at, node in segment.their_unmatched.items() if node.op.is_random]
    computed = [at for at, node in segment.their_unmatched.items() if node.counts]
    if drawn or not computed:
        return drawn[0] if drawn else segment.theirs[-1]
    return computed[0] if reason == "missing step" else computed[-1]


def _names(trace: Trace, arguments: list[int]) -> list[str]:
    return [trace.nodes[at].name for at in arguments if trace.nodes[at].name]


def _line_of(node: TracedNode, found: Explanation) -> str:
    """A wrong number may be written where a helper is called, and not in the helper."""
    for frame in node.place.stack if found.reason in ("epsilon", "number") else ():
        file, _, line = (source := source_of([frame])).rpartition(":")
        code = linecache.getline(file, int(line)).partition("#")[0]
        is_users = source == source_of([frame, *node.place.stack])
        if (
            is_users
            and np.isclose(list(map(float, _NUMBER.findall(code))), abs(found.facts["ours"]), 1e-6, 0).any()
        ):
            return source
    return node.op.alias_line if found.reason == "alias" else node.place.line


def blame_the_caller(port: Trace, mistake: Mistake) -> None:
    """A helper that is right for its other callers was given the wrong operands by this one."""
    stack = port.nodes[mistake.ours].place.stack
    if mistake.reason not in ("other operand", "other weights", "exchanged") or not stack:
        return
    stacks = {node.place.stack for node in port.nodes}
    for depth in range(stack.index(users_frame(stack)) + 1, len(stack)):
        is_only_caller = all(one[: depth + 1] == stack[: depth + 1] for one in mistake.stacks)
        has_others = any(
            one[:depth] == stack[:depth] and one[: depth + 1] != stack[: depth + 1] for one in stacks
        )
        if not (is_only_caller and has_others) or is_numerical_library(stack[depth]):
            return
        mistake.source = source_of(stack[depth:])


def _random(segment: Segment) -> Explanation | None:
    ours = [at for at, node in segment.unmatched.items() if node.op.is_random]
    theirs = any(node.op.is_random for node in segment.their_unmatched.values())
    if not (ours or theirs):
        return None
    return Explanation(ours[0] if ours else segment.end, "random", _who_draws(bool(ours), theirs))


def _who_draws(port: bool, original: bool) -> dict[str, Any]:
    return {"sides": "both" if port and original else "port" if port else "original"}


def _unexplained(segment: Segment) -> Explanation:
    matching = segment.matching
    starts = {match for at in segment.ours for match in matching.matches.get(at, ())}
    is_extra = matching.original.origin(segment.theirs[-1]) in starts and is_distinctive(segment.value)
    first, last = matching.port.source(segment.first), matching.port.source(segment.end)
    reason = (
        "extra step"
        if is_extra
        else {"b": "other mask", "i": "other indices"}.get(segment.value.dtype.kind, "differs")
    )
    calls = [node.place.call for node in segment.their_unmatched.values() if node.counts and node.place.call]
    return Explanation(
        segment.first, reason, {"last": "" if last == first else last, "calls": list(dict.fromkeys(calls))}
    )


_EXPLANATIONS = (
    _random,
    wiring.wrong_argument,
    wiring.aliased,
    wiring.exchanged,
    wiring.rearranged,
    wiring.missing_step,
    remedy_for,
    wiring.reshaped,
    wiring.other_weights,
)
"""The first that fits is taken."""


def at_output(matching: Matching, pair: Pair, reason: str, values: tuple[Array, Array] | None) -> Mistake:
    ours, theirs = matching.port.outputs[pair.ours], matching.original.outputs[pair.theirs]
    facts = {
        "ours": ours.name,
        "theirs": theirs.name,
        "shapes": [
            str(matching.port.returned[pair.ours].shape),
            str(matching.original.returned[pair.theirs].shape),
        ],
    }
    return Mistake(ours.node, theirs.node, matching.port.source(ours.node), reason, facts, values, places=1)


def unresolved(matching: Matching, output: int) -> Mistake:
    """The first unmatched value on the longest way to an output, where no substitution has helped."""
    port, original, at = matching.port, matching.original, output
    while unmatched := [one for one in port.nodes[at].inputs if matching.depth[one]]:
        at = max(unmatched, key=matching.depth.__getitem__)
    before = port.ancestors([at], lambda one: one not in matching.matches)
    theirs = _next_in_original(matching, before)
    their_before = (
        [] if theirs is None else original.ancestors([theirs], lambda one: one not in matching.covered)
    )
    draws = (
        any(port.nodes[one].op.is_random for one in before),
        any(original.nodes[one].op.is_random for one in their_before),
    )
    strangers = _names(port, [one for one in before if one in matching.arguments.our_rest])
    reason, facts = ("random", _who_draws(*draws)) if any(draws) else ("unresolved", {"strangers": strangers})
    for padding, value in other_paddings(port, at):
        if matches := matching.find(value):
            reason, facts, theirs = "padding", padding, matches[0]
            break
    at = port.with_a_line(at)
    return Mistake(at, theirs, port.source(at), reason, facts, is_last=True)


def _next_in_original(matching: Matching, places: list[int]) -> int | None:
    """The first unmatched step that reads these values of the port, if possible after the latest of them."""
    starts = [match for one in places for match in matching.matches.get(one, ())]
    readers = [one for match in starts for one in matching.original.readers(match)]
    unmatched = [one for one in readers if one not in matching.covered]
    return min(unmatched, key=lambda one: (one < max(starts), one), default=None)
