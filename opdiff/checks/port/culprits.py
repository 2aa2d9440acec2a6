"""The likeliest line at a frontier, where no edit has confirmed one."""

from enum import IntEnum, auto

import numpy as np

from opdiff.graph import Role, Trace, is_float
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.values import MASKED, is_distinctive

_BEHIND = 4
"""How many computed steps may lie between a choice of elements and the first value that it makes wrong."""


class _Kind(IntEnum):
    """The ways to choose elements, with the likeliest to be wrong first."""

    MASK_OR_INDEX = auto()
    LOOKUP = auto()
    SLICE = auto()
    JOIN = auto()
    REORDERING = auto()
    OTHER = auto()


def likeliest(frontier: Frontier) -> tuple[int, str]:
    """A node and its reason. An op that gets right numbers has mostly been given the wrong ones of them."""
    port, first = frontier.port, _first_wrong(frontier)
    # A softmax cannot be wrong in itself, and nor can a line that the original runs too.
    is_victim = port.source(first) in frontier.their_lines or "softmax" in port.nodes[first].place.call
    for behind in range(_BEHIND if is_victim or _has_wrong_partners(frontier, first) else 1):
        if choosers := _choosers(frontier, first, behind):
            at = _earliest_unlike(
                frontier, min(choosers, key=lambda one: (_kind(port, one), _is_plain(frontier, one), -one))
            )
            at = _trimming(port, at) if _kind(port, at) is _Kind.JOIN else at
            return at, {"b": "other mask", "i": "other indices"}.get(
                port.nodes[at].value.dtype.kind, "other elements"
            )
    return first if is_victim else frontier.first_partly_right or first, "parts"


def _has_wrong_partners(frontier: Frontier, at: int) -> bool:
    """Whether it multiplies parts of the original's values, which must then not belong together."""
    port = frontier.port
    factors = list(map(port.origin, port.nodes[at].inputs))
    return port.nodes[at].op.name in ("mul", "dot_general") and all(
        frontier.is_right(one) and one not in frontier.matching.matches for one in factors
    )


def _first_wrong(frontier: Frontier) -> int:
    first = frontier.source
    while earlier := [one for one in frontier.port.nodes[first].inputs if frontier.depths.get(one)]:
        first = max(earlier, key=frontier.depths.__getitem__)
    return first


def leak_at(frontier: Frontier, is_causal: bool) -> int:
    """For a program against a part of itself: the first op that mixes, or the mask or move that lets it."""
    port, first = frontier.port, _first_wrong(frontier)
    between = port.ancestors(
        [first], lambda at: at == first or not (port.nodes[at].is_new and at in frontier.data)
    )
    for at in between if is_causal else ():
        value = port.nodes[at].value
        if (
            port.nodes[at].role is Role.COMPUTE
            and value.ndim > 1
            and value.shape[-2] == value.shape[-1]
            and at not in frontier.data
        ):
            hides = value if value.dtype == bool else value <= MASKED
            above = hides[..., *np.triu_indices(value.shape[-1], 1)]
            if above.any() and not above.all():  # It hides only some of the later positions.
                return at
    moves = [at for at in between if port.nodes[at].op.name in ("rev", "roll") and at in frontier.data]
    return moves[-1] if moves else first


def _choosers(frontier: Frontier, first: int, behind: int) -> list[int]:
    """The port's own masks, indices and slices that choose what this node or the `behind` before read."""
    port, steps = frontier.port, {first: 0}
    for at in (at for at in reversed(frontier.suspects) if at in steps):
        node = port.nodes[at]
        if (further := steps[at] + (node.is_new and at in frontier.data and at != first)) <= behind:
            steps |= {one: min(steps.get(one, further), further) for one in node.inputs}
    own = (at for at in steps if port.nodes[at].place.stack and port.source(at) not in frontier.their_lines)
    # Only a product has so little of a formula that the order of its operands' elements is the likelier.
    is_product = port.nodes[first].op.name in ("dot_general", "conv_general_dilated") and not behind
    last = _Kind.REORDERING if is_product else _Kind.JOIN
    return [at for at in own if _kind(port, at) <= last and (behind or at not in frontier.cleared)]


def _kind(port: Trace, at: int) -> _Kind:
    node = port.nodes[at]
    if node.role is Role.COMPUTE:
        return (
            _Kind.MASK_OR_INDEX
            if not is_float(node.value)
            else _Kind.LOOKUP
            if node.op.only_copies
            else _Kind.OTHER
        )
    if node.role is not Role.MOVE or node.is_row:
        return _Kind.OTHER
    # All pieces of a split are used, so only those of a weight can go to the wrong shard.
    if node.value.size < port.nodes[node.inputs[0]].value.size and (
        node.op.name != "split" or _is_of_weights(port, at)
    ):
        return _Kind.SLICE if is_float(node.value) else _Kind.MASK_OR_INDEX
    if node.inputs[1:] and any(port.source(one) != node.place.line for one in node.inputs):
        return _Kind.JOIN
    is_reordering = node.op.name in ("transpose", "rev", "roll") and node.value.squeeze().ndim > 3
    return _Kind.REORDERING if is_reordering else _Kind.OTHER


def _is_of_weights(port: Trace, at: int) -> bool:
    sources = port.ancestors([at], lambda one: port.nodes[one].role is Role.MOVE)
    return all(port.nodes[one].role is not Role.COMPUTE for one in sources)


def _is_plain(frontier: Frontier, at: int) -> bool:
    """Whether it is a mere range, or an index that the original has too."""
    node = frontier.port.nodes[at]
    return not node.inputs or (node.value.dtype != bool and frontier.is_their_choice(at))


def maker_of(frontier: Frontier, operand: int, reader: int) -> int | None:
    """The op of another line that made this operand for the reader alone, unless the original has it too.

    With another operand in its place, that line would have no use.
    """
    port, line = frontier.port, frontier.port.source(reader)
    while port.source(operand) == line and len(port.nodes[operand].inputs) == 1:
        operand = port.nodes[operand].inputs[0]
    node = port.nodes[operand]
    is_own = node.inputs and node.place.line not in (line, "", *frontier.their_lines)
    is_only_use = all(port.source(one) == line for one in port.consumers[operand])
    is_theirs = is_distinctive(node.value) and frontier.matching.has_exact_match(node.value)
    return operand if is_own and is_only_use and not is_theirs and not node.is_row else None


def own_line(frontier: Frontier, at: int) -> int:
    """The node, or the latest on the port's own lines that it is made from. The original runs the others."""
    port = frontier.port
    shared = port.ancestors(
        [at], lambda one: port.source(one) in frontier.their_lines and not frontier.is_right(one)
    )
    own = (
        one for one in shared if port.nodes[one].place.stack and port.source(one) not in frontier.their_lines
    )
    return max((one for one in own if not frontier.is_right(one)), default=at)


def _trimming(port: Trace, join: int) -> int:
    """A cache that grows may be cut to its window in a later round. That slice chooses what it keeps."""
    rounds = {at for at, site in enumerate(port.sites) if site == port.sites[join]}
    read = (one for at in sorted(rounds) for one in port.nodes[at].inputs)
    return next(
        (one for one in read if _kind(port, one) is _Kind.SLICE and port.nodes[one].inputs[0] in rounds), join
    )


def _earliest_unlike(frontier: Frontier, at: int) -> int:
    """Of a mask that combines several, the one part that the original does not have."""
    port = frontier.port
    while port.nodes[at].value.dtype == bool:
        parts = [
            one for one in map(port.origin, port.nodes[at].inputs) if port.nodes[one].value.dtype == bool
        ]
        unlike = [one for one in parts if not frontier.is_their_choice(one)]
        if (
            len(unlike) != 1
            or not port.nodes[unlike[0]].inputs
            or port.source(unlike[0]) in frontier.their_lines
        ):
            break
        at = unlike[0]
    return at
