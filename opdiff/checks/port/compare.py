"""A port against its original's trace: the arguments, then the mathematics, then the rounding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.constants import rounding_that_explains
from opdiff.checks.port.locate import Locator
from opdiff.checks.port.mistake import Mistake, at_output
from opdiff.checks.port.probes import Prober
from opdiff.checks.port.python_lines import trace_number
from opdiff.checks.port.repair import Repair
from opdiff.checks.port.rounding import Rounding, judge_rounding
from opdiff.checks.port.shares import share_out
from opdiff.checks.port.ties import tie_of
from opdiff.errors import Refusal
from opdiff.graph import Trace, is_float
from opdiff.graph.alignment.arguments import pair_arguments
from opdiff.graph.alignment.candidates import Substitution
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.names import drop_lone_effects
from opdiff.graph.alignment.outputs import Outputs, likeliest_pairs, noise_of, pair_outputs
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.alignment.search import WINDOW, Search
from opdiff.graph.values import Index, is_distinctive, sample

_MOST_WRONG_ARGUMENTS = 8
_UNSURE: tuple[str, ...] = (
    "differs",
    "unresolved",
    "order",
    "other mask",
    "other indices",
    "other operand",
    "missing step",
)
_UNSURE += ("extra step", "mask", "factor", "counts", "number", "other values", "shuffled", "setting")


@dataclass
class Comparison:
    matching: Matching
    outputs: Outputs
    """How the outputs pair once every mistake is corrected."""
    mistakes: list[Mistake] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    """The pairs of outputs, with the likeliest for those that still differ."""
    rounded: list[int] = field(default_factory=list)
    """The port's nodes that differ only by the rounding of a constant."""
    rounding: Rounding | None = None
    """None unless the mathematics agree."""
    is_patched: bool = False
    """Whether the original's value was put in at each mistake."""
    unprobed: list[str] = field(default_factory=list)
    """The constant weights, masks and bounds that could not be moved."""


def compare(port: Trace, original: Trace) -> Comparison:
    """The port's trace is left with the original's values wherever it departed."""
    drop_lone_effects(port, original)
    for name, trace in (("the port", port), ("the original", original)):
        if not any(one.size for one in trace.returned):
            raise Refusal(f"{name} returns no array, so there is nothing to compare.")
    noise = noise_of(port), noise_of(original)
    result = compare_mathematics(port, original, noise)
    if not result.mistakes:
        _require_evidence(port, result.pairs)
        result.rounding = judge_rounding(result.matching, result.pairs)
        result.mistakes = result.rounding.mistakes
    if not result.mistakes and not result.rounded:
        result.mistakes = _probed(result, noise)
    return result


def _probed(result: Comparison, noise: Sequence[list[float]]) -> list[Mistake]:
    """The mistakes that other inputs show. The traces are left with those."""
    port, original = result.matching.port, result.matching.original
    prober = Prober(result.matching, result.pairs)
    probe, result.unprobed = prober.first_that_differs(), prober.unprobed
    if probe is None:
        return []
    port.give(probe.ours)
    original.give(probe.theirs)
    # A weight that the port holds in another order has got its new numbers in the wrong one.
    mistakes = [
        one for one in compare_mathematics(port, original, noise).mistakes if "argument" not in one.facts
    ]
    for mistake in mistakes:
        mistake.facts["probe"] = dict(probe.facts)
    return mistakes


def compare_mathematics(port: Trace, original: Trace, noise: Sequence[list[float]]) -> Comparison:
    """In float64 alone. `noise` has each side's `noise_of`."""
    arguments = pair_arguments(port, original)
    matching = Matching(port, original, arguments)
    result, repair = Comparison(matching, pair_outputs(port, original, arguments, noise)), Repair(matching)
    if result.outputs.differ and (mistake := _other_arguments(matching, result.outputs)):
        result.mistakes = [mistake]
    elif ends := _ends_to_search(port, result.outputs):
        _locate(result, repair, ends, noise)
    outputs, result.is_patched = result.outputs, bool(repair.mistakes)
    result.pairs = [*outputs.pairs, *likeliest_pairs(port.wide_outputs, original.wide_outputs, outputs)]
    if repair.mistakes and not (outputs.differ or any(one.is_last for one in repair.mistakes)):
        share_out(matching, repair.mistakes, repair.patches, result.pairs)
    result.mistakes += [_transposed_output(matching, pair) for pair in outputs.transposed]
    result.mistakes += [at_output(matching, pair, "misnamed output", None) for pair in outputs.misnamed[:1]]
    result.mistakes += _cut_outputs(matching, outputs)[:1]
    return result


def _locate(result: Comparison, repair: Repair, ends: set[int], noise: Sequence[list[float]]) -> None:
    """Where values match whole, the original's are put in. Where they only do in parts, edits are tried."""
    matching, port, original = result.matching, result.matching.port, result.matching.original
    differing = likeliest_pairs(port.wide_outputs, original.wide_outputs, result.outputs)
    if differing and (tie := tie_of(port, original, differing)):
        result.mistakes = [tie]
        return
    frontier = Frontier(matching, differing) if differing else None
    if frontier and frontier.is_in_parts:
        if rounded := rounding_that_explains(frontier):
            result.rounded = rounded
        else:
            locator = Locator(frontier)
            result.mistakes = [locator.best() or locator.likeliest()]
        return
    before = [node.value for node in port.nodes]
    repair.run(ends, _their_outputs(port, original, result.outputs))
    result.outputs = pair_outputs(port, original, matching.arguments, noise)
    repair.name_the_rest(_ends_that_differ(port, result.outputs))
    _drop_those_past_another_branch(repair, port, before)
    result.mistakes = sorted(repair.mistakes, key=lambda one: ("argument" not in one.facts, one.ours))
    result.rounded = [patch.substitution.ours for patch in repair.patches if patch.mistake is None]
    if result.outputs.differ and result.mistakes:
        result.mistakes[-1].is_last = True
    if frontier and result.mistakes and (result.mistakes[1:] or result.mistakes[0].reason in _UNSURE):
        with _holding(port, before):
            if rounded := rounding_that_explains(frontier) if result.outputs.differ else []:
                result.mistakes, repair.mistakes, result.rounded = [], [], rounded
            elif better := _better(frontier, result.mistakes):
                result.mistakes, repair.mistakes = [better], []
    for mistake in repair.mistakes:
        if (
            frontier
            and mistake.reason in ("number", "divisor", "counts")
            and mistake.source == port.source(mistake.ours)
        ):
            trace_number(frontier, mistake)


def _drop_those_past_another_branch(repair: Repair, port: Trace, before: Sequence[Array]) -> None:
    """A correction may send a token to another expert. The graph has only the way that it took before."""

    def has_changed(at: int) -> bool:
        return not (is_float(before[at]) or np.array_equal(port.nodes[at].value, before[at]))

    changed = filter(has_changed, port.ancestors(list(filter(has_changed, port.seen))))
    choice = next((at for at in changed if any(map(is_float, port.operands(at)))), len(port.nodes))
    earlier = [one for one in repair.mistakes if one.ours < choice] or repair.mistakes[:1]
    if len(earlier) < len(repair.mistakes):
        repair.mistakes, earlier[-1].is_last = earlier, True


@contextmanager
def _holding(trace: Trace, values: list[Array]) -> Iterator[None]:
    now = [node.value for node in trace.nodes]
    for node, value in zip(trace.nodes, values, strict=True):
        node.value = value
    yield
    for node, value in zip(trace.nodes, now, strict=True):
        node.value = value


def _better(frontier: Frontier, mistakes: Sequence[Mistake]) -> Mistake | None:
    """One change that closes the gap says more than a range of lines, or than several findings."""
    found, locator = mistakes[0], Locator(frontier, mistakes[0].source)
    is_innocent, is_vague = (
        _blames_the_innocent(frontier, mistakes),
        found.reason in ("unresolved", "differs"),
    )
    if "argument" in found.facts and not (is_innocent or _is_paired(frontier, found)):
        return None
    best = locator.best() if is_innocent or is_vague or mistakes[1:] else locator.edited()
    if best and (is_innocent or found.reason == "unresolved" or not best.is_last):
        return best
    if not (is_innocent or (is_vague and not mistakes[1:] and not _pools(frontier, found))):
        return None
    guess = locator.likeliest()
    # A table or an index that differs is itself the likeliest, unless the original's own line builds it.
    is_on_data = found.ours in frontier.data or found.source in frontier.their_lines
    has_signs = frontier.has_parts or guess.reason != "parts" or (is_on_data and frontier.first_partly_right)
    return guess if is_innocent or has_signs else None


def _pools(frontier: Frontier, found: Mistake) -> bool:
    """A wrong maximum has only its operand's numbers, which are right, so the frontier lies past it."""
    port, at = frontier.port, found.ours
    return at in frontier.last_right and any(
        np.isin(sample(port.nodes[at].value), one).all() for one in port.operands(at)
    )


def _is_paired(frontier: Frontier, found: Mistake) -> bool:
    """Whether it blames an argument, although the original has each of them."""
    return found.reason in ("other values", "shuffled") and not frontier.matching.arguments.our_rest


def _blames_the_innocent(frontier: Frontier, mistakes: Sequence[Mistake]) -> bool:
    """A substitution may blame what the original has too, where the true mistake has no counterpart."""
    found, lines = mistakes[0], frontier.their_lines
    is_their_mask = frontier.port.nodes[found.ours].value.dtype == bool and frontier.is_their_choice(
        found.ours
    )
    is_their_argument = found.reason == "other values" and _is_paired(frontier, found)
    has_their_line = any(one.reason == "differs" and one.source in lines for one in mistakes[1:])
    return is_their_mask or is_their_argument or (has_their_line and found.source not in lines)


def _ends_that_differ(port: Trace, outputs: Outputs) -> list[int]:
    return [port.outputs[at].node for at in outputs.our_rest] if outputs.differ else []


def _ends_to_search(port: Trace, outputs: Outputs) -> set[int]:
    """A class or a token can be the same on both sides although what it was chosen from is not."""
    if outputs.differ or any(is_distinctive(port.wide_outputs[pair.ours]) for pair in outputs.pairs):
        return set(_ends_that_differ(port, outputs))
    return set(port.ends)


def _their_outputs(port: Trace, original: Trace, outputs: Outputs) -> list[Substitution]:
    """For each output that differs, the likeliest of the original's."""
    ours, theirs = port.wide_outputs, original.wide_outputs
    return [
        Substitution(
            port.outputs[one.ours].node, original.outputs[one.theirs].node, one.aligned(ours, theirs)[1]
        )
        for one in likeliest_pairs(ours, theirs, outputs)
    ]


def _require_evidence(port: Trace, pairs: list[Pair]) -> None:
    """Zeros and NaN agree whatever the two programs compute."""
    values = [port.wide_outputs[pair.ours][pair.our_part] for pair in pairs]
    for pair, value in zip(pairs, values, strict=True):
        if np.isnan(value).all():
            raise Refusal(
                f"the {port.outputs[pair.ours].name} is NaN on both sides, which proves nothing. "
                "mode=accuracy finds where that starts."
            )
    if not any(is_distinctive(one) or (not is_float(one) and one.any()) for one in values):
        raise Refusal(
            "the outputs of both sides are zeros or constants, which prove nothing. Use other inputs."
        )


def _other_arguments(matching: Matching, outputs: Outputs) -> Mistake | None:
    """Many arrays of the same sizes with other values, as when no checkpoint was loaded."""
    port, original, arguments = matching.port, matching.original, matching.arguments
    ours, theirs = (
        [port.nodes[at] for at in arguments.our_rest],
        [original.nodes[at] for at in arguments.their_rest],
    )
    if len(ours) <= min(_MOST_WRONG_ARGUMENTS, max(len(arguments.ours) // 2, 1)):
        return None
    is_shuffled = is_distinctive(ours[0].value) and Index([node.value for node in theirs]).find(ours[0].value)
    if is_shuffled or sum(node.value.size for node in ours) != sum(node.value.size for node in theirs):
        return None
    # Weights that were folded or scaled as they were loaded lead back to the original's values.
    end = next(
        (at for at, depth in enumerate(matching.depth) if depth >= WINDOW),
        _ends_that_differ(port, outputs)[0],
    )
    if any(Search(matching, end, {}).nearly_matched()):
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
    return Mistake(first, other, port.source(first), "arguments", facts, places=1, is_last=True)


def _cut_outputs(matching: Matching, outputs: Outputs) -> list[Mistake]:
    """An output that is right as far as it goes, but is only a part of the other side's."""
    cut = [one for one in outputs.pairs if one.ours in outputs.our_rest or one.theirs in outputs.their_rest]
    return [] if outputs.differ else [at_output(matching, pair, "cut output", None) for pair in cut]


def _transposed_output(matching: Matching, pair: Pair) -> Mistake:
    ours, theirs = matching.port.returned[pair.ours], matching.original.returned[pair.theirs]
    return at_output(matching, pair, "transposed output", (ours, theirs.reshape(ours.shape)))
