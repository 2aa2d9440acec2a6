"""Telling a slip from the rounding of a constant, which no run in float64 can undo.

A rotary table, a folded batch norm or a number typed with seven digits was rounded when it was made.
A wider tolerance would pass those, but would pass a wrong epsilon too.
"""

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.port.stretch import Stretch, constant
from opdiff.port.trace import Node, Role
from opdiff.port.values import MASKED, TOLERANCE, agree, is_float, is_telling, numbers, scale_of

_FLOAT32 = DTYPES["float32"].roundoff
_MARGIN = 16
_MOST_NODES = 200


def is_rounding(stretch: Stretch) -> bool:
    ours, theirs = stretch.value, stretch.wanted
    if not is_float(ours):
        return False
    # A deep model can amplify the rounding of float64 itself past the tolerance.
    if agree(ours, theirs, tolerance=_MARGIN * TOLERANCE):
        return True
    if stretch.end in stretch.matching.twins:
        return False
    nodes = [*stretch.unmatched.values(), *stretch.their_unmatched.values()]
    if rounded := [_roundoff(node) for node in nodes if node.is_rounded]:
        return agree(ours, theirs, tolerance=min(4 * _MARGIN * max(rounded), 0.05))
    if not _is_table(stretch):
        return _is_within_sensitivity(stretch)
    # An angle of a thousand radians is rounded a thousand times as coarsely as its cosine.
    is_computed = ours.size > 1 and any(node.role is Role.COMPUTE for node in nodes)
    arrays = [node.value for node in nodes if is_float(node.value) and node.value.size > 1]
    slack = _MARGIN * _FLOAT32 * max(map(_largest, arrays)) if is_computed else 0.0
    narrowest = max((_roundoff(node) for node in nodes if node.role is Role.ARGUMENT), default=0.0)
    return agree(ours, theirs, slack, max(narrowest, 4 * _FLOAT32))


def _roundoff(node: Node) -> float:
    dtype = DTYPES.get(node.format, DTYPES["float32"])
    return dtype.roundoff if dtype.is_inexact else 0.0


def _largest(value: Array) -> float:
    sizes = np.abs(wide := numbers(value))
    return float(sizes[np.isfinite(sizes) & (wide.real > MASKED)].max(initial=0))


def _is_table(stretch: Stretch) -> bool:
    """Whether it reads no weight or activation that the two programs share, and so at most a table."""
    port, matched = stretch.matching.port, [at for at in stretch.ours if at in stretch.matching.twins]
    sources = port.ancestors(matched, most=_MOST_NODES)
    named = [port.nodes[at] for at in sources if port.nodes[at].role is Role.ARGUMENT and port.nodes[at].name]
    return len(sources) < _MOST_NODES and not any(is_telling(node.value) for node in named)


def _is_within_sensitivity(stretch: Stretch) -> bool:
    """Whether moving each of the port's constants by one rounding moves the end as far as it is off."""
    gap = numbers(stretch.value) - numbers(stretch.wanted)
    if not agree(stretch.value, stretch.wanted, tolerance=0.05):
        return False
    reach, signs = 0.0, np.random.default_rng(0)
    for at, node in stretch.unmatched.items():
        if not node.inputs and _may_be_rounded(node.value):
            moved = numbers(node.value) * (1 + _roundoff(node) * signs.choice([-1, 1], node.value.shape))
            reach += scale_of(np.abs(stretch.with_changes({at: constant(moved)}) - stretch.value))
    return scale_of(np.abs(np.where(np.isfinite(gap), gap, 0))) <= _MARGIN / 4 * reach


def _may_be_rounded(value: Array) -> bool:
    """A whole number was never rounded, and nor was one that eight bits hold."""
    real = numbers(value).real
    return is_float(value) and bool((np.frexp(real)[0] * 256 % 1).any() and (real != np.round(real)).any())
