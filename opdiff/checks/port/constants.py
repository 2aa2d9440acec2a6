"""Telling a mistake from the rounding of a constant, which no run in float64 can undo.

A rotary table, a folded batch norm or a number typed with seven digits was rounded when it was made.
A wider tolerance would pass those, but would pass a wrong epsilon too.
"""

import numpy as np
from scipy import optimize

from opdiff.cases import DTYPES, Array
from opdiff.checks.port.segment import Segment
from opdiff.graph import Role, is_float
from opdiff.graph.values import MASKED, TOLERANCE, agree, is_distinctive, numbers, sample, scale_of

_FLOAT32 = DTYPES["float32"].roundoff
_MARGIN = 16
_MOST_APART = 0.05
"""No rounding excuses a larger relative difference."""
_MOST_NODES = 200


def is_rounding(segment: Segment) -> bool:
    ours, theirs = segment.value, segment.wanted
    if not is_float(ours):
        return False
    # A deep model can amplify the rounding of float64 itself past the tolerance.
    if agree(ours, theirs, tolerance=_MARGIN * TOLERANCE):
        return True
    if segment.end in segment.matching.matches:
        return False
    nodes = [*segment.unmatched.values(), *segment.their_unmatched.values()]
    if roundoff := _roundoff_of_opaque_end(segment):
        return agree(ours, theirs, tolerance=min(4 * _MARGIN * roundoff, _MOST_APART))
    if not _is_table(segment):
        return _is_within_sensitivity(segment)
    # An angle of a thousand radians is rounded a thousand times as coarsely as its cosine.
    is_computed = ours.size > 1 and any(node.role is Role.COMPUTE for node in nodes)
    arrays = [node.value for node in nodes if is_float(node.value) and node.value.size > 1]
    slack = _MARGIN * _FLOAT32 * max(map(_largest, arrays)) if is_computed else 0.0
    narrowest = max((node.leeway for node in nodes if node.role is Role.ARGUMENT), default=0.0)
    return agree(ours, theirs, slack, max(narrowest, 4 * _FLOAT32))


def _roundoff_of_opaque_end(segment: Segment) -> float:
    """The roundoff of a step with no float64 form, if either side ends in one."""
    port, original = segment.matching.port, segment.matching.original
    ends = port.nodes[port.origin(segment.end)], original.nodes[original.origin(segment.theirs[-1])]
    return max((node.roundoff for node in ends if node.inputs), default=0.0)


def _largest(value: Array) -> float:
    sizes = np.abs(wide := numbers(value))
    return float(sizes[np.isfinite(sizes) & (wide.real > MASKED)].max(initial=0))


def _is_table(segment: Segment) -> bool:
    """Whether these nodes only build a constant, such as a rotary table."""
    port, matched = segment.matching.port, [at for at in segment.ours if at in segment.matching.matches]
    sources = port.ancestors(matched, most=_MOST_NODES)
    named = [port.nodes[at] for at in sources if port.nodes[at].role is Role.ARGUMENT and port.nodes[at].name]
    return len(sources) < _MOST_NODES and not any(is_distinctive(node.value) for node in named)


def _is_within_sensitivity(segment: Segment) -> bool:
    """Whether moving each of the port's rounded values by one rounding moves the end as far as it is off."""
    if not agree(segment.value, segment.wanted, tolerance=_MOST_APART):
        return False
    fitted = _fitted_literals(segment)
    value, signs = segment.with_changes(fitted), np.random.default_rng(0)
    # An inner step of the original's that has no float64 form cannot be run again.
    reach = scale_of(value) * max((node.roundoff for node in segment.their_unmatched.values()), default=0.0)
    for at, node in segment.unmatched.items():
        if node.roundoff if node.inputs else _may_be_rounded(node.value):
            roundoff = _FLOAT32 if at in fitted else node.leeway
            moved = numbers(fitted.get(at, node.value)) * (
                1 + roundoff * signs.choice([-1, 1], node.value.shape)
            )
            reach += scale_of(np.abs(segment.with_changes(fitted | {at: moved}) - value))
    gap = numbers(value) - numbers(segment.wanted)
    return scale_of(np.abs(np.where(np.isfinite(gap), gap, 0))) <= _MARGIN / 4 * reach


def _fitted_literals(segment: Segment) -> dict[int, Array]:
    """For each literal whose exact value is not known, the one within its rounding that fits best.

    A rounding of bfloat16 moves a result as far as many a mistake does. But it only moves it in the one
    direction that its literal has.
    """
    unknown = {
        at: node for at, node in segment.unmatched.items() if node.role is Role.LITERAL and node.roundoff
    }
    wanted = sample(segment.wanted)
    if not (unknown and (ordinary := np.isfinite(wanted) & (wanted.real > MASKED)).any()):
        return {}

    def literals(steps: Array) -> dict[int, Array]:
        pairs = zip(unknown.items(), steps, strict=True)
        return {at: node.value * (1 + step * node.roundoff) for (at, node), step in pairs}

    def misses(steps: Array) -> Array:
        gaps = np.nan_to_num(sample(segment.with_changes(literals(steps))) - wanted, posinf=0, neginf=0)[
            ordinary
        ]
        return np.concatenate([gaps.real, gaps.imag]) / (scale_of(wanted) or 1) / _FLOAT32

    # The guess and the author's number may lie on either side of the literal.
    return literals(optimize.least_squares(misses, np.zeros(len(unknown)), bounds=(-2, 2)).x)


def _may_be_rounded(value: Array) -> bool:
    """A whole number was never rounded, and nor was one that eight bits hold."""
    real = numbers(value).real
    return is_float(value) and bool((np.frexp(real)[0] * 256 % 1).any() and (real != np.round(real)).any())
