"""Gradients that differ only because an operand lies on a kink, where each framework has its own slope."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.mistake import Mistake
from opdiff.graph import Trace, is_float, widened
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.alignment.pairing import Pair

_STEP, _CLOSED = 1e-13, 1e-8


def tie_of(port: Trace, original: Trace, pairs: Sequence[Pair]) -> Mistake | None:
    """The outputs must agree once those operands are moved off their kinks, on both sides or in the port."""
    if not any(node.place.is_backward for node in port.nodes) or not (ours := _ties(port)):
        return None
    theirs = _ties(original) if original.can_run else {}
    for sign in (-1, 1):
        moved = _outputs(port, ours, sign)
        for their_ties in ({}, theirs)[: 1 + bool(theirs)]:
            wanted = _outputs(original, their_ties, sign) if their_ties else original.wide_outputs
            if (gap(pairs, moved, wanted) or 0.0) < _CLOSED:
                at, (_, tied) = next(iter(ours.items()))
                facts = {"op": port.nodes[at].op.name, "count": int(tied.sum())}
                values = pairs[0].aligned(port.wide_outputs, original.wide_outputs)
                return Mistake(
                    at,
                    next(iter(theirs), None),
                    port.source(at),
                    "tie",
                    facts,
                    values,
                    places=len(ours),
                    share=1.0,
                )
    return None


def _ties(trace: Trace) -> dict[int, tuple[int, Array]]:
    """By each forward op that has some: its operand, and which elements of that lie on the kink."""
    found = {}
    for at, node in enumerate(trace.nodes):
        if node.op.has_kinks and not node.place.is_backward and node.inputs and is_float(node.value):
            operand, *bounds = sorted(node.inputs, key=lambda one: not trace.nodes[one].counts)
            value = trace.nodes[operand].value
            kinks = [
                *(trace.nodes[one].value for one in bounds),
                *(some[0] for some in node.op.settings.values()),
            ]
            tied = np.any(
                [
                    np.broadcast_to(value == one, node.value.shape)
                    for one in (kinks if bounds else [0, *kinks])
                ],
                0,
            )
            if tied.any() and tied.shape == value.shape:
                found[at] = operand, tied
    return found


def _outputs(trace: Trace, ties: dict[int, tuple[int, Array]], sign: int) -> list[Array]:
    def moved(at: int, tied: Array) -> Array:
        value = widened(trace.nodes[at].value)
        return np.asarray(value + sign * _STEP * tied * np.maximum(np.abs(value), 1))

    return trace.outputs_with({at: moved(at, tied) for at, tied in ties.values()})
