"""A port against its original's trace: the arguments, then the mathematics, then the rounding."""

from dataclasses import dataclass, field

import numpy as np

from opdiff.errors import Refusal
from opdiff.port.arguments import pair_arguments
from opdiff.port.candidates import Substitution
from opdiff.port.jax_trace import JaxTrace
from opdiff.port.matching import Matching
from opdiff.port.outputs import Outputs, likeliest_pairs, noise_of, pair_outputs, wide_outputs
from opdiff.port.pairing import Pair
from opdiff.port.repair import Repair
from opdiff.port.rounding import Rounding, judge_rounding
from opdiff.port.search import WINDOW, Search
from opdiff.port.shares import share_out
from opdiff.port.slip import Slip, at_output
from opdiff.port.trace import Trace
from opdiff.port.values import Index, is_float, is_telling

_MOST_WRONG_ARGUMENTS = 8


@dataclass
class Comparison:
    matching: Matching
    outputs: Outputs
    """As they pair once every slip is mended."""
    slips: list[Slip] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    """Of the outputs, with the likeliest for those that still differ."""
    rounded: list[int] = field(default_factory=list)
    """The port's nodes that differ only by the rounding of a constant."""
    rounding: Rounding | None = None
    """None unless the mathematics agree."""


def compare(port: JaxTrace, original: Trace) -> Comparison:
    """The port's trace is left with the original's values wherever it departed."""
    for name, trace in (("the port", port), ("the original", original)):
        if not any(one.real.size for one in trace.outputs):
            raise Refusal(f"{name} returns no array, so there is nothing to compare.")
    arguments = pair_arguments(port, original)
    noise = noise_of(port), noise_of(original)
    matching = Matching(port, original, arguments)
    result, repair = Comparison(matching, pair_outputs(port, original, arguments, noise)), Repair(matching)
    if result.outputs.differ and (slip := _other_arguments(matching, result.outputs)):
        result.slips = [slip]
    elif ends := _ends_to_search(port, result.outputs):
        repair.run(ends, _their_outputs(port, original, result.outputs))
        result.outputs = pair_outputs(port, original, arguments, noise)
        repair.name_the_rest(_ends_that_differ(port, result.outputs))
        result.slips = sorted(repair.slips, key=lambda slip: ("argument" not in slip.facts, slip.ours))
        result.rounded = [patch.substitution.ours for patch in repair.patches if patch.slip is None]
    outputs = result.outputs
    result.pairs = [*outputs.pairs, *likeliest_pairs(wide_outputs(port), wide_outputs(original), outputs)]
    result.slips += [_transposed_output(matching, pair) for pair in outputs.transposed]
    result.slips += [at_output(matching, pair, "misnamed output", None) for pair in outputs.misnamed[:1]]
    result.slips += _cut_outputs(matching, outputs)[:1]
    if not result.slips:
        _require_evidence(port, result.pairs)
        result.rounding = judge_rounding(matching, result.pairs)
        result.slips = result.rounding.slips
    elif repair.slips and not outputs.differ:
        share_out(matching, repair.slips, repair.patches, result.pairs)
    return result


def _ends_that_differ(port: Trace, outputs: Outputs) -> list[int]:
    return [port.outputs[at].node for at in outputs.our_rest] if outputs.differ else []


def _ends_to_search(port: Trace, outputs: Outputs) -> set[int]:
    """A class or a token can be the same on both sides although what it was chosen from is not."""
    if outputs.differ or any(is_telling(wide_outputs(port)[pair.ours]) for pair in outputs.pairs):
        return set(_ends_that_differ(port, outputs))
    return {output.node for output in port.outputs}


def _their_outputs(port: Trace, original: Trace, outputs: Outputs) -> list[Substitution]:
    """For each output that differs, the likeliest of the original's."""
    ours, theirs = wide_outputs(port), wide_outputs(original)
    return [
        Substitution(
            port.outputs[one.ours].node, original.outputs[one.theirs].node, one.aligned(ours, theirs)[1]
        )
        for one in likeliest_pairs(ours, theirs, outputs)
    ]


def _require_evidence(port: Trace, pairs: list[Pair]) -> None:
    """Zeros and NaN agree whatever the two programs compute."""
    values = [wide_outputs(port)[pair.ours][pair.our_part] for pair in pairs]
    for pair, value in zip(pairs, values, strict=True):
        if np.isnan(value).all():
            raise Refusal(
                f"the {port.outputs[pair.ours].name} is NaN on both sides, which proves nothing. "
                "mode=accuracy finds where that starts."
            )
    if not any(is_telling(one) or (not is_float(one) and one.any()) for one in values):
        raise Refusal(
            "the outputs of both sides are zeros or constants, which prove nothing. Use other inputs."
        )


def _other_arguments(matching: Matching, outputs: Outputs) -> Slip | None:
    """Many arrays of the same sizes with other values, as when no checkpoint was loaded."""
    port, original, arguments = matching.port, matching.original, matching.arguments
    ours, theirs = (
        [port.nodes[at] for at in arguments.our_rest],
        [original.nodes[at] for at in arguments.their_rest],
    )
    if len(ours) <= min(_MOST_WRONG_ARGUMENTS, max(len(arguments.ours) // 2, 1)):
        return None
    is_shuffled = is_telling(ours[0].value) and Index([node.value for node in theirs]).find(ours[0].value)
    if is_shuffled or sum(node.value.size for node in ours) != sum(node.value.size for node in theirs):
        return None
    # Weights that were folded or scaled as they were loaded lead back to the original's values.
    end = next(
        (at for at, depth in enumerate(matching.depth) if depth >= WINDOW),
        _ends_that_differ(port, outputs)[0],
    )
    if any(Search(matching, end, ()).nearly_matched()):
        return None
    first = port.with_a_line(min(arguments.our_rest, key=lambda at: port.consumers[at][:1]))
    our_names, their_names = ([node.name or "a constant" for node in side] for side in (ours, theirs))
    facts = {
        "count": len(ours),
        "total": len(arguments.ours),
        "our_names": our_names,
        "their_names": their_names,
    }
    other = original.with_a_line(arguments.their_rest[0])
    return Slip(first, other, port.source(first), "arguments", facts, places=1, is_last=True)


def _cut_outputs(matching: Matching, outputs: Outputs) -> list[Slip]:
    """An output that is right as far as it goes, but is only a part of the other side's."""
    cut = [one for one in outputs.pairs if one.ours in outputs.our_rest or one.theirs in outputs.their_rest]
    return [] if outputs.differ else [at_output(matching, pair, "cut output", None) for pair in cut]


def _transposed_output(matching: Matching, pair: Pair) -> Slip:
    ours, theirs = matching.port.outputs[pair.ours].real, matching.original.outputs[pair.theirs].real
    return at_output(matching, pair, "transposed output", (ours, theirs.reshape(ours.shape)))
