"""One model against itself: a row must not see other rows, nor a position later ones."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opdiff.cases import identical
from opdiff.checks.bits import other_bits
from opdiff.checks.port.culprits import leak_at
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import dotted
from opdiff.errors import Refusal
from opdiff.graph import Maker, Program, Trace
from opdiff.graph.alignment.arguments import pair_arguments
from opdiff.graph.alignment.frontier import Frontier
from opdiff.graph.alignment.layouts import layouts
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.outputs import noise_of
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.alignment.steering import steered_trace
from opdiff.graph.axes import Axes
from opdiff.graph.values import TOLERANCE, agree
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import norm_apart
from opdiff.settings import Limits

_ROUNDED = 1e-5
"""How far the outputs may be apart where a table was rounded or an op has no form in float64."""


def leaks(program: Program, axes: Axes, limits: Limits, wants_bits: bool) -> Iterator[CheckResult]:
    """The function runs again on each part of its arguments, which must give that part of its outputs."""
    length, variant = axes.length(program.arguments), axes.key.removesuffix("_axes")
    whole = steered_trace(program, limits)
    compared, bits = set[int](), list[CheckResult]()
    for part in (parts := axes.parts(length)):
        try:
            other = program.on(axes.cut(program.arguments, part))
            cut = steered_trace(other, limits)
        except Refusal as refusal:
            yield CheckResult.not_checked(variant, WHOLE, f"on {_words(axes, part)} alone, {refusal}")
            return
        pairs = list(_pairs(whole, cut, part, length))
        compared.update(pair.ours for pair in pairs)
        if differing := _differing(whole, cut, pairs):
            yield _leak(whole, cut, differing, axes, part)
            return
        if (
            wants_bits
            and not bits
            and not all(identical(*pair.aligned(whole.returned, cut.returned)) for pair in pairs)
        ):
            graphs = program.graph(), other.graph()
            ours, theirs = (Trace.of(one, limits, opens_ops=False) for one in graphs)
            bits = [
                replace(one, variant=f"{variant}_bits{at}")
                for at, one in enumerate(other_bits(ours, theirs, pairs, graphs), 1)
            ]
    yield from bits
    if not compared:
        yield CheckResult.not_checked(variant, WHOLE, f"no output gets shorter with the axes of {axes.key}")
        return
    others = [dotted(one.name) for at, one in enumerate(whole.outputs) if at not in compared]
    count = (
        f"{len(parts)} of {length - 1} shorter lengths"
        if axes.is_causal
        else f"{len(parts)} of {length} rows"
    )
    note = f"{count} give alone what they give in the whole, in float64"
    yield CheckResult(
        variant, WHOLE, None, note=f"{note}. Without that axis: {', '.join(others[:4])}" if others else note
    )


def _pairs(whole: Trace, cut: Trace, part: slice, length: int) -> Iterator[Pair]:
    """An output has the axis wherever it has got shorter, also if that is merged with the axes after it."""
    places = {one.name: at for at, one in enumerate(cut.outputs)}
    for ours, output in enumerate(whole.outputs):
        if (theirs := places.get(output.name)) is None:
            continue
        large, small = whole.returned[ours].shape, cut.returned[theirs].shape
        small = small if len(small) == len(large) else (1, *small)  # A row that was squeezed.
        steps = [one // length if one != its else 0 for one, its in zip(large, small, strict=False)]
        index = tuple(slice(part.start * step, part.stop * step) if step else slice(None) for step in steps)
        if any(steps) and whole.returned[ours][index].shape == small:
            yield Pair(ours, theirs, layouts(small, small)[0], our_part=index)


def _differing(whole: Trace, cut: Trace, pairs: list[Pair]) -> list[Pair]:
    is_rounded = any(node.roundoff for trace in (whole, cut) for node in trace.nodes if node.value.size > 1)
    noise, tolerance = noise_of(whole), _ROUNDED if is_rounded else TOLERANCE
    return [
        one
        for one in pairs
        if not agree(*one.aligned(whole.wide_outputs, cut.wide_outputs), noise[one.ours], tolerance)
    ]


def _leak(whole: Trace, cut: Trace, pairs: list[Pair], axes: Axes, part: slice) -> CheckResult:
    with np.errstate(all="ignore"):
        frontier = Frontier(Matching(whole, cut, pair_arguments(whole, cut)), pairs)
        at = leak_at(frontier, axes.is_causal)
    node, norm = (
        whole.nodes[at],
        norm_apart(*frontier.pair.aligned(whole.wide_outputs, cut.wide_outputs)[::-1]),
    )
    facts: dict[str, object] = {
        "part": _words(axes, part),
        "name": dotted(whole.outputs[frontier.pair.ours].name),
        "norm": norm,
    }
    facts["axes"] = list(node.op.params.get("axes", ()))
    reason = "sees later" if axes.is_causal else "sees other rows"
    fault = Fault(Cause.VALUE, Blame.NEITHER, reason=reason, facts=facts, diagnosis=Diagnosis.LEAK)
    fault = replace(
        fault, elements=int(frontier.wrong(frontier.pair).sum()), error=norm if np.isfinite(norm) else None
    )
    return CheckResult(
        axes.key.removesuffix("_axes"),
        Maker(node.op.name, 0, node.place, node.dtype, node.value.shape),
        fault,
    )


def _words(axes: Axes, part: slice) -> str:
    return f"the first {part.stop} positions" if axes.is_causal else f"row {part.start}"
