"""Telling a mistake from the rounding of a constant, which no run in float64 can undo.

A rotary table, a folded batch norm or a number typed with seven digits was rounded when it was made.
A wider tolerance would pass those, but would pass a wrong epsilon too.
"""

from collections.abc import Mapping

import numpy as np
import scipy  # It loads `optimize` only when that is used.

from opdiff.cases import DTYPES, Array, DType
from opdiff.checks.port.segment import Segment
from opdiff.graph import Role, is_float
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.values import MASKED, TOLERANCE, agree, is_distinctive, numbers, sample, scale_of
from opdiff.judge.apart import norm_apart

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
    if roundoff := _roundoff_of_opaque_end(segment):
        return agree(ours, theirs, tolerance=min(4 * _MARGIN * roundoff, _MOST_APART))
    if not ((is_table := _is_table(segment)) or agree(ours, theirs, tolerance=_MOST_APART)):
        return False
    numbers_meant = _their_rounded_numbers(segment)
    changes = numbers_meant | _fitted_literals(segment, numbers_meant)
    return (_is_rounded_table if is_table else _is_within_sensitivity)(segment, changes)


def rounding_that_explains(frontier: Frontier) -> list[int]:
    """The port's own constants, if one rounding of them moves the outputs as far as they are off."""
    port, signs = frontier.port, np.random.default_rng(0)
    theirs = frontier.original.wide_outputs
    if (apart := gap(frontier.pairs, port.wide_outputs, theirs) or 0.0) > _MOST_APART:
        return []
    nodes = {at: port.nodes[at] for at in frontier.suspects if at not in frontier.matching.matches}
    rounded = {
        at: one
        for at, one in nodes.items()
        if one.roundoff or (not one.inputs and one.value.size > 1 and _may_be_rounded(one.value))
    }
    moved = {
        at: numbers(one.value) * (1 + one.leeway * signs.choice([-1, 1], one.value.shape))
        for at, one in rounded.items()
    }
    reach = max(map(norm_apart, port.outputs_with(moved), port.wide_outputs)) if moved else 0.0
    return list(rounded) if apart <= _MARGIN / 4 * reach else []


def _is_rounded_table(segment: Segment, changes: Mapping[int, Array]) -> bool:
    nodes = [*segment.unmatched.values(), *segment.their_unmatched.values()]
    # An angle of a thousand radians is rounded a thousand times as coarsely as its cosine.
    is_computed = segment.value.size > 1 and any(node.role is Role.COMPUTE for node in nodes)
    arrays = [node.value for node in nodes if is_float(node.value) and node.value.size > 1]
    slack = _MARGIN * _FLOAT32 * max(map(_largest, arrays)) if is_computed else 0.0
    narrowest = max((node.leeway for node in nodes if node.role is Role.ARGUMENT), default=0.0)
    return agree(segment.with_changes(changes), segment.wanted, slack, max(narrowest, 4 * _FLOAT32))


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


def _is_within_sensitivity(segment: Segment, changes: dict[int, Array]) -> bool:
    """Whether moving each of the port's rounded values by one rounding moves the end as far as it is off."""
    value, signs = segment.with_changes(changes), np.random.default_rng(0)
    # The original's steps may not be run again, so a rounding among them is taken to reach the end as it is.
    theirs = (node.roundoff for node in segment.their_unmatched.values() if node.role is not Role.LITERAL)
    reach = scale_of(value) * max(theirs, default=0.0)
    for at, node in segment.unmatched.items():
        if node.roundoff if node.inputs else _may_be_rounded(node.value):
            steps = (_FLOAT32 if at in changes else node.leeway) * signs.choice([-1, 1], node.value.shape)
            moved = numbers(changes.get(at, node.value)) * (1 + steps)
            reach += scale_of(np.abs(segment.with_changes(changes | {at: moved}) - value))
    misses = numbers(value) - numbers(segment.wanted)
    return scale_of(np.abs(np.where(np.isfinite(misses), misses, 0))) <= _MARGIN / 4 * reach


def _their_rounded_numbers(segment: Segment) -> dict[int, Array]:
    """The numbers that the original holds in 16 bits, for those of the port's that round to them."""
    leaves = (segment.matching.original.nodes[at] for at in segment.theirs)
    theirs = [one for one in leaves if not one.inputs and one.value.size == 1 and one.leeway > _FLOAT32]
    return {
        at: numbers(other.value).reshape(node.value.shape)
        for at, node in segment.unmatched.items()
        for other in theirs
        if node.value.size == 1
        and is_float(node.value)
        and _round_alike(node.value, other.value, DTYPES[other.dtype])
    }


def _round_alike(ours: Array, theirs: Array, dtype: DType) -> bool:
    return bool(dtype.round(numbers(ours).real.ravel()) == dtype.round(numbers(theirs).real.ravel()))


def _fitted_literals(segment: Segment, changes: dict[int, Array]) -> dict[int, Array]:
    """For each literal whose exact value is not known, the one within its rounding that fits best.

    A rounding of bfloat16 moves a result as far as many a mistake does. But it only moves it in the one
    direction that its literal has.
    """
    literals = {at: node for at, node in segment.unmatched.items() if node.role is Role.LITERAL}
    unknown = {at: node for at, node in literals.items() if node.roundoff and at not in changes}
    wanted = sample(segment.wanted)
    if not (unknown and (ordinary := np.isfinite(wanted) & (wanted.real > MASKED)).any()):
        return {}

    def moved(steps: Array) -> dict[int, Array]:
        pairs = zip(unknown.items(), steps, strict=True)
        return {at: numbers(node.op.real(())[0]) * (1 + step * node.roundoff) for (at, node), step in pairs}

    def misses(steps: Array) -> Array:
        gaps = np.nan_to_num(
            sample(segment.with_changes(changes | moved(steps))) - wanted, posinf=0, neginf=0
        )
        return np.concatenate([gaps.real[ordinary], gaps.imag[ordinary]]) / (scale_of(wanted) or 1) / _FLOAT32

    return moved(scipy.optimize.least_squares(misses, np.zeros(len(unknown)), bounds=(-1, 1)).x)


def _may_be_rounded(value: Array) -> bool:
    """A whole number was never rounded, nor one that eight bits hold, or four in an array of 16 bits."""
    real, steps = numbers(value).real, 16 if value.size > 1 and value.itemsize == 2 else 256
    return is_float(value) and bool((np.frexp(real)[0] * steps % 1).any() and (real != np.round(real)).any())
