"""For programs that agree in float64: whether rounding explains the gap between their real outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opdiff.cases import DTYPES, Array, dtype_of
from opdiff.judge.summation import keep_bits
from opdiff.model.formula import norm_apart
from opdiff.port.casts import Cast, casts_of, precision
from opdiff.port.jax_trace import JaxTrace
from opdiff.port.matching import Matching
from opdiff.port.outputs import gap, real_outputs, wide_outputs
from opdiff.port.pairing import Pair
from opdiff.port.shares import MOST_RERUNS
from opdiff.port.slip import Slip, at_output
from opdiff.port.values import is_float, is_telling, numbers, scale_of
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
    slips: list[Slip] = field(default_factory=list)
    has_ties: bool = False
    """The port is less accurate, but only because rounding tips a comparison."""
    is_less_accurate: bool = False
    """With no cast to account for it, that is only a slip if it costs half of the original's digits."""


def judge_rounding(matching: Matching, pairs: Sequence[Pair]) -> Rounding:
    """A port that is far less accurate than its original has a slip, at its casts if they account for it."""
    port, original = matching.port, matching.original
    real, wide = (real_outputs(port), real_outputs(original)), (wide_outputs(port), wide_outputs(original))
    ours = theirs = allowed = 0.0
    # A port that is given narrow arguments and returns narrow outputs is meant to be narrow.
    given = [DTYPES[port.nodes[at].format] for at in matching.arguments.ours]
    chosen = max((dtype.roundoff for dtype in given if dtype.is_inexact), default=0.0)
    for pair in (pair for pair in pairs if is_float(real[0][pair.ours])):
        (mine, other), true = pair.aligned(*real), pair.aligned(*wide)[1]
        errors = norm_apart(mine, true), norm_apart(other, true)
        # An original that overflows excuses only the same overflow.
        if math.isinf(errors[1]):
            errors = min(errors[0], norm_apart(mine, other)), errors[1]
        else:
            allowed = max(allowed, errors[1])
        allowed = max(allowed, dtype_of(other if is_float(other) else mine).roundoff)
        allowed = max(allowed, min(dtype_of(mine).roundoff, chosen))
        ours, theirs = max(ours, errors[0]), max(theirs, errors[1])
    result = Rounding((ours, theirs), casts_of(matching))
    if ours <= _FACTOR * allowed:
        result.slips = _changed_integers(matching, pairs, chosen)[:1]
        return result
    result.is_less_accurate = True
    result.slips = _harmful_casts(matching, result, pairs, allowed)
    result.has_ties = not result.slips and ours <= 4 * _effect_of_ties(port, pairs)
    if not (result.slips or result.has_ties) and ours > math.sqrt(allowed) / 2:
        worst = max(pairs, key=lambda pair: gap([pair], *real) or 0.0)
        result.slips = [at_output(matching, worst, "less accurate", worst.aligned(*real))]
    return result


def _changed_integers(matching: Matching, pairs: Sequence[Pair], roundoff: float) -> list[Slip]:
    """Discrete outputs of which rounding changes more than near ties explain, such as ids in a float32.

    `roundoff` is that of the port's arguments.
    """
    traces, slips = (matching.port, matching.original), []
    real, wide = list(map(real_outputs, traces)), list(map(wide_outputs, traces))
    near_ties = math.sqrt(max(roundoff, DTYPES["float32"].roundoff)) / 2
    for pair in (pair for pair in pairs if not is_float(real[0][pair.ours])):
        (mine, other), true = pair.aligned(*real), pair.aligned(*wide)[1]
        if np.mean(mine != true) > _FACTOR * max(float(np.mean(other != true)), near_ties):
            slips.append(at_output(matching, pair, "less accurate", (mine, other)))
    return slips


def _harmful_casts(
    matching: Matching, rounding: Rounding, pairs: Sequence[Pair], allowed: float
) -> list[Slip]:
    port, slips = matching.port, []
    narrower = [cast for cast in rounding.casts if cast.is_narrower][:MOST_RERUNS]
    effects = [_effect(port, pairs, partial(_rounded_at, port, cast)) for cast in narrower]
    for cast, effect in zip(narrower, effects, strict=True):
        if effect > max(min(rounding.errors[0], max(effects)) / _FACTOR, allowed):
            node, at = port.nodes[cast.ours], port.with_a_line(cast.ours)
            facts = {
                "ours": cast.formats[0],
                "theirs": cast.formats[1],
                "name": "" if node.inputs else node.name,
            }
            share = effect / sum(effects) if math.isfinite(sum(effects)) else None
            theirs = matching.original.with_a_line(cast.theirs)
            slips.append(
                Slip(at, theirs, port.source(at), "narrower", facts, places=cast.places, share=share)
            )
    return slips


def _effect(port: JaxTrace, pairs: Sequence[Pair], change: Callable[[int, list[Array]], Array]) -> float:
    """How far a change moves the outputs in float64."""
    moved, plain = port.rerun(change), wide_outputs(port)
    return max((norm_apart(moved[one.ours], plain[one.ours]) for one in pairs), default=0.0)


def _rounded_at(port: JaxTrace, cast: Cast, at: int, operands: list[Array]) -> Array:
    node, bits = port.nodes[at], int(precision(cast.formats[0]))

    def rounded(value: Array) -> Array:
        return value if value.dtype.kind == "c" else keep_bits(numbers(value), bits)

    if at not in cast.nodes or precision(node.format) > bits:
        return port.steps[at](*operands)
    # A chip cuts the operands of a float32 product, and not its result.
    if node.op in PRODUCTS and port.equations[at].outvars[0].aval.dtype.name != node.format:
        return port.steps[at](*map(rounded, operands[:2]), *operands[2:])
    return rounded(port.steps[at](*operands))


def _effect_of_ties(port: JaxTrace, pairs: Sequence[Pair]) -> float:
    """How far the outputs move if the comparisons that rounding can tip go the other way.

    One ReLU whose input is 1e-7 on one side and -1e-7 on the other changes a gradient by far more than that.
    """

    def tipped(sign: int, at: int, operands: list[Array]) -> Array:
        node = port.nodes[at]
        if (which := _CHOOSERS.get(node.op)) is not None and is_telling(x := operands[which]):
            step = _FACTOR * 2.0 ** -precision(port.nodes[node.inputs[which]].format) * scale_of(x)
            # Zeros that a ReLU has made are the same on both sides.
            operands[which] = x + sign * step * np.random.default_rng(at).choice([-1, 1], x.shape) * (x != 0)
        return port.steps[at](*operands)

    chooses = any(node.op in _CHOOSERS for node in port.nodes)
    return max(_effect(port, pairs, partial(tipped, sign)) for sign in (1, -1)) if chooses else 0.0
