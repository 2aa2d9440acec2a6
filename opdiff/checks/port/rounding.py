"""For programs that agree in float64: whether rounding explains the gap between their real outputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low

import numpy as np

from opdiff.cases import DTYPES, Array, dtype_of
from opdiff.checks.port.casts import Cast, casts_of, precision
from opdiff.checks.port.mistake import Mistake, at_output
from opdiff.checks.port.shares import MOST_RERUNS
from opdiff.checks.shares import shares_of
from opdiff.graph import Trace, TracedNode, is_float, roundoff_of
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.values import is_distinctive, numbers, scale_of
from opdiff.judge.apart import norm_apart
from opdiff.judge.summation import keep_bits
from opdiff.runners.cutting import PRODUCTS

_FACTOR = 16
"""A port may be this many times as far from float64 as its original, or as one rounding of the outputs."""
_CHOOSERS = dict.fromkeys(("lt", "le", "gt", "ge", "argmax", "argmin", "top_k"), 0) | {
    "select_and_scatter_add": 1
}
"""For each op that chooses, the operand that it chooses by."""


@dataclass
class Rounding:
    errors: tuple[float, float]
    """How far the real outputs of the port and of the original are from float64."""
    casts: list[Cast]
    mistakes: list[Mistake] = field(default_factory=list)
    has_ties: bool = False
    """The port is less accurate, but only because rounding tips a comparison."""
    is_less_accurate: bool = False
    """With no cast to account for it, that is only a mistake if it costs half of the original's digits."""


def judge_rounding(matching: Matching, pairs: Sequence[Pair]) -> Rounding:
    """A port that is far less accurate than its original has a mistake, at the casts that cause that."""
    port, original = matching.port, matching.original
    real, wide = (port.returned, original.returned), (port.wide_outputs, original.wide_outputs)
    ours = theirs = allowed = 0.0
    # A port with narrow arguments is meant to be narrow if its outputs or most of its products are.
    given = [DTYPES[port.nodes[at].format] for at in matching.arguments.ours]
    chosen = max((dtype.roundoff for dtype in given if dtype.is_inexact), default=0.0)
    usual = median_low([roundoff_of(one.dtype) for one in port.nodes if one.op.name in PRODUCTS] or [0.0])
    for pair in (pair for pair in pairs if is_float(real[0][pair.ours])):
        (mine, other), true = pair.aligned(*real), pair.aligned(*wide)[1]
        errors = norm_apart(mine, true), norm_apart(other, true)
        # An original that overflows excuses only the same overflow.
        if math.isinf(errors[1]):
            errors = min(errors[0], norm_apart(mine, other)), errors[1]
        else:
            allowed = max(allowed, errors[1])
        allowed = max(allowed, dtype_of(other if is_float(other) else mine).roundoff)
        allowed = max(allowed, min(max(dtype_of(mine).roundoff, usual), chosen))
        ours, theirs = max(ours, errors[0]), max(theirs, errors[1])
    result = Rounding((ours, theirs), casts_of(matching))
    if ours <= _FACTOR * allowed:
        result.mistakes = _changed_integers(matching, pairs, chosen)[:1]
        return result
    result.is_less_accurate = True
    result.mistakes = _harmful_casts(matching, result, pairs, allowed)
    result.has_ties = not result.mistakes and ours <= 4 * _effect_of_ties(port, pairs)
    if not (result.mistakes or result.has_ties) and ours > math.sqrt(allowed) / 2:
        worst = max(pairs, key=lambda pair: gap([pair], *real) or 0.0)
        result.mistakes = [at_output(matching, worst, "less accurate", worst.aligned(*real))]
    return result


def _changed_integers(matching: Matching, pairs: Sequence[Pair], roundoff: float) -> list[Mistake]:
    """Discrete outputs of which rounding changes more than near ties explain, such as ids in a float32.

    `roundoff` is that of the port's arguments.
    """
    traces, mistakes = (matching.port, matching.original), []
    real, wide = [one.returned for one in traces], [one.wide_outputs for one in traces]
    near_ties = math.sqrt(max(roundoff, DTYPES["float32"].roundoff)) / 2
    for pair in (pair for pair in pairs if not is_float(real[0][pair.ours])):
        (mine, other), true = pair.aligned(*real), pair.aligned(*wide)[1]
        if np.mean(mine != true) > _FACTOR * max(float(np.mean(other != true)), near_ties):
            mistakes.append(at_output(matching, pair, "less accurate", (mine, other)))
    return mistakes


def _harmful_casts(
    matching: Matching, rounding: Rounding, pairs: Sequence[Pair], allowed: float
) -> list[Mistake]:
    port, mistakes = matching.port, []
    narrower = [cast for cast in rounding.casts if cast.is_narrower][:MOST_RERUNS]
    effects = [_effect_of_cast(port, pairs, cast) for cast in narrower]
    for cast, effect, share in zip(narrower, effects, shares_of(effects), strict=True):
        if effect > max(min(rounding.errors[0], max(effects)) / _FACTOR, allowed):
            node, at = port.nodes[cast.ours], port.with_a_line(cast.ours)
            facts = {
                "ours": cast.formats[0],
                "theirs": cast.formats[1],
                "name": "" if node.inputs else node.name,
            }
            theirs = matching.original.with_a_line(cast.theirs)
            mistakes.append(
                Mistake(at, theirs, port.source(at), "narrower", facts, places=cast.places, share=share)
            )
    return mistakes


def _effect(port: Trace, pairs: Sequence[Pair], change: Callable[..., Array], nodes: Iterable[int]) -> float:
    """How far the outputs move in float64 if `change(node, *operands)` computes each of these nodes."""
    moved = port.outputs_with({at: partial(change, port.nodes[at]) for at in nodes})
    return max((norm_apart(moved[one.ours], port.wide_outputs[one.ours]) for one in pairs), default=0.0)


def _effect_of_cast(port: Trace, pairs: Sequence[Pair], cast: Cast) -> float:
    bits = int(precision(cast.formats[0]))

    def rounded(value: Array) -> Array:
        return value if value.dtype.kind == "c" else keep_bits(numbers(value), bits)

    def change(node: TracedNode, *operands: Array) -> Array:
        if node.dtype != node.format:  # A chip cuts the operands of a float32 product, and not its result.
            return node.wide(*map(rounded, operands[:2]), *operands[2:])
        return rounded(node.wide(*operands))

    return _effect(port, pairs, change, (at for at in cast.nodes if precision(port.nodes[at].format) <= bits))


def _effect_of_ties(port: Trace, pairs: Sequence[Pair]) -> float:
    """How far the outputs move if the comparisons that rounding can tip go the other way.

    One ReLU whose input is 1e-7 on one side and -1e-7 on the other changes a gradient by far more than that.
    """

    def tipped(sign: int, node: TracedNode, *operands: Array) -> Array:
        which, given = _CHOOSERS[node.op.name], list(operands)
        if is_distinctive(x := operands[which]):
            step = _FACTOR * roundoff_of(port.nodes[node.inputs[which]].format) * scale_of(x)
            # Zeros that a ReLU has made are the same on both sides.
            signs = np.random.default_rng(node.inputs[which]).choice([-sign, sign], x.shape)
            given[which] = x + step * signs * (x != 0)
        return node.wide(*given)

    choosers = [at for at, node in enumerate(port.nodes) if node.op.name in _CHOOSERS]
    return max(_effect(port, pairs, partial(tipped, sign), choosers) for sign in (1, -1)) if choosers else 0.0
