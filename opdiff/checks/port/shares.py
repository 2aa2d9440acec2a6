"""How much of the gap in the outputs each mistake makes."""

from collections.abc import Sequence
from functools import partial

from opdiff.cases import Array
from opdiff.checks.port.mistake import Mistake
from opdiff.checks.port.repair import Patch
from opdiff.checks.shares import shares_of
from opdiff.graph import Trace
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.alignment.pairing import Pair

MOST_RERUNS = 12
"""Each share takes one run of the port in float64."""


def share_out(
    matching: Matching, mistakes: Sequence[Mistake], patches: Sequence[Patch], pairs: Sequence[Pair]
) -> None:
    """A mistake's share is by the gap that it leaves when all of the others are corrected."""

    def gap_of(mistake: Mistake) -> float:
        outputs = _with_patches(matching.port, [one for one in patches if one.mistake is not mistake])
        return gap(pairs, outputs, matching.original.wide_outputs) or 0.0

    if len(mistakes) <= MOST_RERUNS:
        gaps = list(map(gap_of, mistakes)) if mistakes[1:] else [1.0]
        for mistake, share in zip(mistakes, shares_of(gaps), strict=True):
            mistake.share = share if any(gaps) else None


def _with_patches(port: Trace, patches: Sequence[Patch]) -> list[Array]:
    by_use = {
        (one.substitution.ours, reader): one
        for one in patches
        for reader in one.substitution.readers or (None,)
    }

    def patched(value: Array, node: int, reader: int | None) -> Array:
        return by_use[node, reader].applied(value) if (node, reader) in by_use else value

    def change(at: int, *operands: Array) -> Array:
        given = zip(operands, port.nodes[at].inputs, strict=True)
        return patched(port.nodes[at].wide(*(patched(value, one, at) for value, one in given)), at, None)

    changed = {node if reader is None else reader for node, reader in by_use}
    return port.outputs_with({at: partial(change, at) for at in changed})
