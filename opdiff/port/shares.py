"""How much of the gap in the outputs each slip makes."""

import math
from collections.abc import Sequence

from opdiff.cases import Array
from opdiff.port.jax_trace import JaxTrace
from opdiff.port.matching import Matching
from opdiff.port.outputs import gap, wide_outputs
from opdiff.port.pairing import Pair
from opdiff.port.repair import Patch
from opdiff.port.slip import Slip

MOST_RERUNS = 12
"""Each share takes one run of the port in float64."""


def share_out(
    matching: Matching, slips: Sequence[Slip], patches: Sequence[Patch], pairs: Sequence[Pair]
) -> None:
    """A slip's share is by the gap that it leaves when all of the others are corrected."""

    def gap_of(slip: Slip) -> float:
        outputs = _with_patches(matching.port, [one for one in patches if one.slip is not slip])
        return gap(pairs, outputs, wide_outputs(matching.original)) or 0.0

    if len(slips) <= MOST_RERUNS:
        gaps = list(map(gap_of, slips)) if slips[1:] else [1.0]
        for slip, own in zip(slips, gaps, strict=True):
            slip.share = own / sum(gaps) if 0 < sum(gaps) < math.inf else None


def _with_patches(port: JaxTrace, patches: Sequence[Patch]) -> list[Array]:
    by_use = {
        (one.substitution.ours, reader): one
        for one in patches
        for reader in one.substitution.readers or (None,)
    }

    def patched(value: Array, node: int, reader: int | None) -> Array:
        return by_use[node, reader].applied(value) if (node, reader) in by_use else value

    def change(at: int, operands: list[Array]) -> Array:
        given = zip(operands, port.nodes[at].inputs, strict=True)
        return patched(port.steps[at](*(patched(value, one, at) for value, one in given)), at, None)

    return port.rerun(change)
