"""For two programs that agree in float64: the ops that round otherwise, and so keep their bits apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opdiff.cases import Array, identical, widen
from opdiff.checks.fusion import Steps, described
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.checks.shares import shares_of
from opdiff.graph import Change, Graph, Maker, Node, Trace
from opdiff.graph.alignment.elements import Elements
from opdiff.graph.alignment.pairing import Pair
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import all_identical, norm_apart

_MOST_SHARES = 16
"""Each share takes one run in float64."""


@dataclass
class _Site:
    """One op of one line, in all layers and rounds."""

    ours: int
    theirs: int
    gaps: dict[int, Array] = field(default_factory=dict)
    """By node, what its own rounding adds to the other side's."""
    elements: int = 0


def other_bits(
    port: Trace, original: Trace, outputs: Sequence[Pair], graphs: Sequence[Graph]
) -> list[CheckResult]:
    """The traces have fused kernels as single nodes, and `graphs` are what they were made from."""
    if all(identical(*pair.aligned(port.returned, original.returned)) for pair in outputs):
        return []
    replacing = _Replacing(port, original)
    found = list(_of_sites(port, original, list(replacing.sites.values())))
    for graph, trace, op_by_op in zip(graphs, (port, original), replacing.op_by_op, strict=True):
        if not all_identical(trace.returned, op_by_op):
            found.append(_of_plain_call(graph, "the other side" if trace is original else "it"))
    is_closed = all(identical(*pair.aligned(replacing.replaced, replacing.op_by_op[1])) for pair in outputs)
    why = "their bits still differ with every op that was named replaced"
    return found if is_closed and found else [*found, CheckResult.not_checked("bits", WHOLE, why)]


class _Replacing:
    """A run of the port in its real dtypes, in which each element that the original has too gets its bits.

    So an op differs only if it rounds otherwise on the very same operands.
    """

    def __init__(self, port: Trace, original: Trace) -> None:
        self._port, self._original = port, original
        self.sites: dict[tuple[str, str], _Site] = {}
        reals: dict[object, Array] = {}
        self.op_by_op = port.run(), original.run(observe=lambda node, _, value: reals.update({node: value}))
        self._theirs = [reals[node] for node in original.nodes]
        self._elements = Elements(original, _rounding(original))
        changes: dict[Node, Change] = {port.nodes[at]: partial(self._value, at) for at in _rounding(port)}
        self.replaced = port.run(replace=changes)

    def _value(self, at: int, *operands: Array) -> Array:
        port, node = self._port, self._port.nodes[at]
        real = node.op.real(operands)[node.result]
        ours, wanted, partner = real.ravel(), np.array(real.ravel()), None
        is_same, is_set = np.zeros((2, real.size), bool)
        # A cast keeps a number in float64, so the original may have it in several roundings. Any will do.
        for overlap in self._elements.overlaps(node.value):
            if (theirs := self._theirs[overlap.node]).dtype == real.dtype:
                bits, is_first = theirs.flat[overlap.theirs], ~is_set[overlap.ours]
                wanted[overlap.ours[is_first]], is_set[overlap.ours] = bits[is_first], True
                is_same[overlap.ours] |= bits == ours[overlap.ours]
                partner = overlap.node if partner is None else partner
        if partner is None or not (is_other := is_set & ~is_same).any():
            return real
        wanted = np.where(is_other, wanted, ours).reshape(real.shape)
        maker = port.origin(at)
        key = port.source(maker), port.nodes[maker].op.name
        site = self.sites.setdefault(key, _Site(maker, self._original.origin(partner)))
        site.gaps[at] = np.nan_to_num(widen(real) - widen(wanted), posinf=0, neginf=0)
        site.elements += int(is_other.sum())
        return wanted


def _rounding(trace: Trace) -> list[int]:
    """The nodes that may round on the way to an output."""
    nodes = ((at, trace.nodes[at]) for at in trace.ancestors(trace.ends))
    floats = ((at, node.op) for at, node in nodes if node.inputs and node.value.dtype == np.float64)
    return [at for at, op in floats if not (op.only_picks or op.only_copies)]


def _of_sites(port: Trace, original: Trace, sites: Sequence[_Site]) -> Iterator[CheckResult]:
    moves = [_movement(port, one) for one in sites] if len(sites) <= _MOST_SHARES else []
    # Independent roundings add up in their squares.
    shares = shares_of([one**2 for one in moves]) if any(moves) else [None] * len(sites)
    for site, share in sorted(zip(sites, shares, strict=True), key=lambda pair: -(pair[1] or 0)):
        ours, theirs = port.nodes[site.ours], original.nodes[site.theirs]
        facts = {"ours": ours.op.name, "theirs": theirs.op.name, "places": len(site.gaps)}
        facts["shapes"] = [_shapes(port, site.ours), _shapes(original, site.theirs)]
        fault = Fault(
            Cause.VALUE,
            Blame.NEITHER,
            site.elements,
            reason="other bits",
            facts=facts,
            diagnosis=Diagnosis.BITS,
        )
        maker = Maker(ours.op.name, 0, ours.place, ours.dtype, ours.value.shape)
        yield CheckResult("bits", maker, fault, share, other=theirs.place)


def _shapes(trace: Trace, at: int) -> str:
    return ", ".join("x".join(map(str, one.shape)) for one in trace.operands(at) if one.size > 1) or "scalars"


def _movement(port: Trace, site: _Site) -> float:
    """How far the outputs move in float64 if this op alone keeps its own rounding."""

    def shifted(at: int, *operands: Array) -> Array:
        return np.asarray(port.nodes[at].wide(*operands) + site.gaps[at])

    moved = port.outputs_with({at: partial(shifted, at) for at in site.gaps})
    return max(map(norm_apart, moved, port.wide_outputs))


def _of_plain_call(graph: Graph, who: str) -> CheckResult:
    """Where a plain call first parts from the same ops run one by one."""
    assert graph.program is not None
    steps = Steps(Run.of(graph), lambda fused, value: not identical(fused, value.real))
    maker, facts, reason = WHOLE, {"who": who}, "plain bits"
    if fewest := steps.fewest() if graph.program.is_compiled else None:
        maker, more = described(fewest[0])
        # A compiler keeps the extra bits of a value that the program casts down.
        maker = next((one.maker() for one in fewest[0] if one.op.is_cast), maker)
        facts, reason = facts | more, "fused bits"
    return CheckResult(
        "fused_bits",
        maker,
        Fault(Cause.VALUE, Blame.NEITHER, reason=reason, facts=facts, diagnosis=Diagnosis.BITS),
    )
