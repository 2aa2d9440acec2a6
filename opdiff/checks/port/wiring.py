"""Slips in which no formula is wrong: a wrong argument, operand or layout, or a step that is left out."""

import linecache
import math
import re
from collections import defaultdict
from itertools import combinations
from typing import Any

import numpy as np

from opdiff.cases import Array, Dims
from opdiff.checks.port.segment import Explanation, Segment
from opdiff.graph import Role, Trace, is_float
from opdiff.graph.alignment.layouts import layout_of, layouts
from opdiff.graph.values import agree, are_shuffled, numbers


def wrong_argument(segment: Segment) -> Explanation | None:
    """An input or a weight that is wrong in itself, or is not the one that belongs there."""
    matching, port, original = segment.matching, segment.matching.port, segment.matching.original
    end, their_end = segment.end, segment.theirs[-1]
    if not port.is_argument(end) or (end in matching.matches and not original.is_argument(their_end)):
        return None
    rows = "".join(
        node.op.name for node in {**segment.unmatched, end: port.nodes[end]}.values() if node.is_row
    )
    facts: dict[str, Any] = {
        "argument": (port.nodes[port.origin(end)].name or "a constant") + rows,
        "theirs": original.nodes[original.origin(their_end)].name or "value",
    }
    ours, wanted = segment.value, segment.wanted
    matches = [original.nodes[original.origin(at)] for at in matching.find(ours)]
    if (
        not original.is_argument(their_end)
        and port.origin(end) in matching.arguments.our_rest
        and ours.size > 1
    ):
        reason = "table"
    elif are_shuffled(ours, wanted):
        reason = _how_shuffled(ours, wanted)
    elif swapped := next((node.name for node in matches if node.role is Role.ARGUMENT and node.name), None):
        if not original.is_argument(their_end):  # The argument is right, and a step after it is missing.
            return None
        reason, facts["holds"] = "swapped", swapped
    elif ours.size > 1 and is_float(ours) and not np.ptp(numbers(ours)):
        reason, facts["value"] = "initial", float(ours.flat[0].real)
    else:
        reason = "other values"
    return Explanation(end, reason, facts)


def _how_shuffled(ours: Array, theirs: Array) -> str:
    if layout_of(ours, theirs):
        return "transposed"
    choices = (axes for count in (1, 2, 3) for axes in combinations(range(ours.ndim), count))
    return "flipped" if any(agree(np.flip(ours, axes), theirs) for axes in choices) else "shuffled"


def aliased(segment: Segment) -> Explanation | None:
    """A state that shares its memory with what is added to it, as a momentum may with a gradient."""
    at = next((at for at, node in segment.unmatched.items() if node.op.alias_line), None)
    return None if at is None else Explanation(at, "alias", {"writer": segment.matching.port.source(at)})


def exchanged(segment: Segment) -> Explanation | None:
    """Two values that are each right, used in each other's place, such as a query and a key."""
    port, matches = segment.matching.port, segment.matching.matches
    if port.origin(segment.end) in matches and are_shuffled(segment.value, segment.wanted):
        segment = segment.extended(2)  # Their product is only transposed, and so has matched.
    starts = [at for at in segment.ours[:-1] if at in matches][-6:]
    for first, second in combinations(starts, 2):
        left, right = port.nodes[first], port.nodes[second]
        if left.value.shape != right.value.shape or first in right.inputs:
            continue
        if segment.agrees_with({first: right.value, second: left.value}):
            is_one_split = left.role is Role.MOVE and port.source(first) == port.source(second)
            facts = {"first": made_from(port, first), "second": made_from(port, second)}
            return Explanation(first if is_one_split else segment.first, "exchanged", facts)
    return None


def made_from(port: Trace, at: int) -> str:
    """An argument's path, or a value's line with the weight that it was made with."""
    if port.is_argument(at):
        return port.nodes[port.origin(at)].name or "a constant"
    inputs = port.nodes[port.origin(at)].inputs
    weights = [
        name for one in inputs if port.is_argument(one) and (name := port.nodes[port.origin(one)].name)
    ]
    return f"{_piece(port, at)} of {port.source(at)}" + (f" (from {weights[-1]})" if weights else "")


def _piece(trace: Trace, at: int) -> str:
    """Which result of a split it is."""
    node = trace.nodes[at]
    if node.op.name not in ("split", "unstack"):
        return f"the {trace.nodes[trace.origin(at)].op.name}"
    siblings = [one for one in trace.consumers[node.inputs[0]] if trace.nodes[one].op.name == node.op.name]
    return f"piece {siblings.index(at) + 1} of {len(siblings)}"


def rearranged(segment: Segment) -> Explanation | None:
    """The right numbers in the wrong places, as after a reshape that should have been a transpose."""
    matching, port, end = segment.matching, segment.matching.port, segment.end
    if segment.first != end or not are_shuffled(segment.value, segment.wanted):
        return None
    chain = [at for at in segment.ours if port.origin(at) == port.origin(end) != at] + _moves_after(port, end)
    odd = [at for at in chain if not matching.has_exact_match(port.nodes[at].value)]
    turns = [at for at in chain if port.nodes[at].op.name in ("transpose", "rev")]
    # A reshape that is odd after a transpose was given the wrong order by that.
    culprits = [at for at in turns if odd and at < odd[0]][-1:] or odd[:1] or turns[-1:] or chain[-1:]
    return Explanation(culprits[0] if culprits else end, "order", {})


def _moves_after(port: Trace, at: int) -> list[int]:
    """The chain of those that keep all of its elements."""
    for later in port.consumers[at]:
        if port.nodes[later].role is Role.MOVE and port.nodes[later].value.size == port.nodes[at].value.size:
            return [later, *_moves_after(port, later)]
    return []


def reshaped(segment: Segment) -> Explanation | None:
    """One line that arranges several values wrongly, such as a query and a key, so that none helps alone."""
    matching, port, by_line = segment.matching, segment.matching.port, defaultdict(list)
    for at, node in segment.unmatched.items():
        if (
            node.op.name == "reshape"
            and port.origin(at) in matching.matches
            and not matching.has_exact_match(node.value)
        ):
            by_line[port.source(at), node.value.shape].append(at)
    for (_, shape), places in by_line.items():
        forms = {at: _their_forms(segment, at) for at in places}
        for common in set.intersection(*map(set, forms.values())):
            for layout in layouts(shape, common) if math.prod(common) == math.prod(shape) else ():
                if segment.agrees_with({at: layout.arranged(forms[at][common], shape) for at in places}):
                    return Explanation(places[0], "order", {})
    return None


def _their_forms(segment: Segment, at: int) -> dict[Dims, Array]:
    """By shape, the first array in which the original holds a node's numbers."""
    matching = segment.matching
    values = [matching.original.nodes[one].value for one in matching.matches[matching.port.origin(at)]]
    return {value.shape: value for value in reversed(values)}


def other_weights(segment: Segment) -> Explanation | None:
    """Weights that are right in themselves, but belong to another layer."""
    port, original, matches = segment.matching.port, segment.matching.original, segment.matching.matches
    ours = [at for at in segment.ours if at in matches and port.is_argument(at)]
    shared = {original.origin(match) for at in ours for match in matches[at]}
    read = {original.origin(at) for at in segment.theirs if original.is_argument(at)}
    misplaced = [at for at in ours if not read & set(map(original.origin, matches[at]))]
    facts = {
        "our_names": [name for at in misplaced if (name := port.nodes[port.origin(at)].name)],
        "their_names": [name for at in sorted(read - shared) if (name := original.nodes[at].name)],
    }
    if not all(facts.values()):
        return None
    reader = next(at for at in segment.ours if misplaced[0] in port.nodes[at].inputs)
    return Explanation(reader, "other weights", facts)


def _operands(segment: Segment, used: int) -> dict[str, Any]:
    """The value that the port uses, and the one that belongs there, as the port has it if it does."""
    matching, theirs = segment.matching, segment.theirs[-1]
    right = next((at for at, matches in matching.matches.items() if theirs in matches), None)
    wanted = (
        f"its {made_from(matching.original, theirs)}" if right is None else made_from(matching.port, right)
    )
    return {"first": made_from(matching.port, used), "second": wanted.replace("its the ", "its ")}


def _does_nothing_to(segment: Segment, reader: int) -> bool:
    """Whether the reader is a clip that passes the original's value, and so the port's form of the step."""
    port = segment.matching.port
    node, source = port.nodes[reader], port.origin(segment.end)
    bounds = [port.nodes[one].value for one in node.inputs if port.origin(one) != source]
    if node.op.name not in ("min", "max") or [one.size for one in bounds] != [1]:
        return False
    return agree(port.nodes[reader].wide(segment.wanted, bounds[0].reshape(())), segment.wanted)


def _is_one_list(port: Trace, at: int) -> bool:
    """Whether it is a piece of a split whose line does not unpack them, so that a later one picks it."""
    file, _, line = port.source(at).rpartition(":")
    is_assigned = re.match(
        r"\s*\w+\s*=\s*[\w.]*(split|chunk|unbind)\(.*\)\s*(#.*)?$", linecache.getline(file, int(line or 0))
    )
    return port.nodes[at].op.name == "split" and bool(is_assigned)


def missing_step(segment: Segment) -> Explanation | None:
    """The port's value is one that the original has too, but the original uses another in its place."""
    port, matches = segment.matching.port, segment.matching.matches
    start = next((at for at in (segment.end, port.origin(segment.end)) if at in matches), None)
    if start is None:
        return None
    reader = next((at for at in port.consumers[segment.end] if at not in matches), segment.end)
    steps = [node for node in segment.their_unmatched.values() if node.counts]
    is_output = any(one.node == start for one in port.outputs)
    has_right_use = is_output or any(at in matches for at in port.consumers[start])
    if not (steps and set(matches[start]) & set(segment.theirs)):
        # A piece of a larger value is chosen where that is split, and any other value where it is read.
        is_piece = port.nodes[start].role is Role.MOVE and not has_right_use and not _is_one_list(port, start)
        return Explanation(start if is_piece else reader, "other operand", _operands(segment, start))
    calls = list(dict.fromkeys(node.place.call.partition("(")[0] or node.op.name for node in steps))
    while port.nodes[reader].role is Role.MOVE and port.consumers[reader]:
        reader = port.consumers[reader][0]
    if port.nodes[reader].op.name == "dot_general" and (factor := segment.factor()) is not None:
        # It may scale an operand or the product, and people write the latter.
        return Explanation(reader, "factor", {"factor": factor})
    # The step belongs where the value is read if the value has a right use too, or is one term of several.
    is_at_reader = (
        has_right_use or calls == [port.nodes[reader].op.name] or port.nodes[start].role is Role.ARGUMENT
    )
    is_at_reader = is_at_reader or _does_nothing_to(segment, reader)
    facts = {"after": port.source(start), "next": port.source(reader), "steps": ", ".join(calls[:4])}
    return Explanation(reader if is_at_reader else start, "missing step", facts)
