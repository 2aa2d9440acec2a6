"""The lines on which the port's values pass through another format than the original's."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from opdiff.cases import DTYPES
from opdiff.graph import Role, Trace
from opdiff.graph.alignment.matching import Matching

_NONE = -1
_NO_FORMAT = (Role.MOVE, Role.LITERAL)
"""A move keeps the format of what it moves, and a Python number is rounded only where it is used."""


@dataclass
class Cast:
    ours: int
    theirs: int
    formats: tuple[str, str]
    nodes: set[int] = field(default_factory=set)
    """The port's nodes that have another format than the original's because of it."""
    places: int = 0

    @property
    def is_narrower(self) -> bool:
        return precision(self.formats[0]) < precision(self.formats[1])


def precision(format: str) -> float:
    """Its significand's bits. An integer is never rounded."""
    if format == "tf32":
        return 11
    return DTYPES[format].precision if DTYPES[format].is_inexact else math.inf


def casts_of(matching: Matching) -> list[Cast]:
    """Each matched value is compared by the narrowest format since the matched values before it."""
    port, original = matching.port, matching.original
    ours, theirs = _narrowest(port, matching.matches), _narrowest(original, matching.covered)
    by_line: dict[tuple[str, ...], Cast] = {}
    cast_of: dict[int, Cast] = {}
    for at, node in enumerate(port.nodes):
        cast = next((cast_of[one] for one in node.inputs if one in cast_of), None)
        matches = [one for one in matching.matches.get(at, ()) if original.nodes[one].role not in _NO_FORMAT]
        if not matches:
            if cast:
                cast_of[at] = cast
                cast.nodes.add(at)
            continue
        mine, other = ours[at], theirs[matches[0]]
        formats = port.nodes[mine].format, original.nodes[other].format
        if precision(formats[0]) == precision(formats[1]) or math.inf in map(precision, formats):
            continue
        # What only stays in the format of an earlier cast belongs to that one.
        held = [node.format, *(port.nodes[one].format for one in port.nodes[mine].inputs)]
        if not (cast and cast.formats == formats and formats[0] in held):
            line = port.source(port.with_a_line(mine)) if port.nodes[mine].inputs else ""
            cast = by_line.setdefault((line, *formats), Cast(mine, other, formats))
            cast.places += 1
        cast.nodes |= {mine, at}
        if node.format == formats[0]:
            cast_of[at] = cast
    return [*by_line.values(), *_of_integers(port, original)]


def _of_integers(port: Trace, original: Trace) -> list[Cast]:
    """The casts of positions or ids to a format that cannot hold them, and that the original never has."""
    theirs = min(range(len(original.nodes)), key=lambda at: precision(original.nodes[at].format))
    return [
        Cast(at, theirs, (node.format, original.nodes[theirs].format), {at}, places=1)
        for at, node in enumerate(port.nodes)
        if node.op.is_cast
        and port.nodes[node.inputs[0]].value.dtype.kind in "iu"
        and precision(node.format) < precision(original.nodes[theirs].format)
        and np.abs(node.value).max(initial=0) > 2 ** precision(node.format)
    ]


def _narrowest(trace: Trace, matched: Container[int]) -> list[int]:
    """For each node, the first one with the fewest bits on its way from the matched values before it."""
    nodes, narrowest = trace.nodes, list[int]()
    for at, node in enumerate(nodes):
        arrays = [one for one in node.inputs if nodes[one].value.size > 1]
        before = [narrowest[one] for one in arrays if one not in matched or nodes[one].role is Role.MOVE]
        keeps_format = node.role is Role.MOVE and node.inputs and node.format == nodes[node.inputs[0]].format
        options = [one for one in before if one != _NONE] + ([] if keeps_format else [at])
        narrowest.append(min(options, key=lambda one: precision(nodes[one].format), default=_NONE))
    return narrowest
