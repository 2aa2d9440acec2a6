"""Other inputs for two programs that agree, since the given ones may hide a mistake.

A weight that is all ones or zeros, a mask that hides nothing and a clamp that nothing reaches prove nothing
about the code around them. Each is moved in the same way on both sides.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, dtype_of
from opdiff.graph import Role, Trace, is_float, widened
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.outputs import gap
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.values import MASKED, agree, is_distinctive, numbers, sample

_VISIBLE = 64
"""A difference counts if it is this many roundings of the outputs' dtype, or in 16 bits a tenth of that."""
_MOST_FACTOR = 1024
"""A bound that only a larger change of an input reaches is a mere guard, such as an epsilon."""
_MOST_THRESHOLDS = 4
_COMPARISONS = ("lt", "le", "gt", "ge")
Changes = dict[int, Array]


class Probe(NamedTuple):
    ours: Changes
    theirs: Changes
    facts: Mapping[str, Any]
    """What the inputs are. `report.mistakes.PROBES` has the words for their `kind`."""
    is_excused: Callable[[Sequence[Array], Sequence[Array]], bool] = lambda *_: False
    """Whether two right programs may differ so on these inputs."""


class _Threshold(NamedTuple):
    """A clamp or a comparison whose operand lies all on one side of a number."""

    node: int
    operand: int
    bound: float


@dataclass
class Prober:
    matching: Matching
    pairs: Sequence[Pair]
    unprobed: list[str] = field(default_factory=list)
    """What could not be moved."""

    def __post_init__(self) -> None:
        self._sides = self.matching.port, self.matching.original

    def first_that_differs(self) -> Probe | None:
        for probe in (*self._weights(), *self._masks(), *self._thresholds()):
            outputs = [
                _outputs(trace, changes) for trace, changes in zip(self._sides, probe[:2], strict=True)
            ]
            if outputs[0] is None or outputs[1] is None:
                self.unprobed.append(
                    ", ".join(probe.facts["names"][:2]) + (" and others" if probe.facts["names"][2:] else "")
                )
            elif self._is_visible(outputs[0], outputs[1]) and not probe.is_excused(outputs[0], outputs[1]):
                return probe
        return None

    def _is_visible(self, ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
        for pair in self.pairs:
            left, right = pair.aligned(ours, theirs)
            dtypes = (
                dtype_of(self._sides[0].returned[pair.ours]),
                dtype_of(self._sides[1].returned[pair.theirs]),
            )
            roundoff = max((one.roundoff for one in dtypes if one.is_inexact), default=0.0)
            is_finite = np.isfinite(left).all() and np.isfinite(right).all()
            if is_finite and (gap([pair], ours, theirs) or 0.0) > min(
                _VISIBLE * max(roundoff, 2.0**-24), 0.025
            ):
                return True
        return False

    # Weights.

    def _weights(self) -> Iterator[Probe]:
        """Arrays of one value and size get the same new numbers, so that none has to be paired."""
        ours, theirs = (_constant_weights(trace) for trace in self._sides)
        changes: tuple[Changes, Changes] = {}, {}
        for kind in ours.keys() | theirs.keys():
            groups = ours.get(kind, []), theirs.get(kind, [])
            names = [
                [trace.nodes[at].name for at in group]
                for trace, group in zip(self._sides, groups, strict=True)
            ]
            if len(groups[0]) != len(groups[1]):
                self.unprobed += max(names, key=len)[:1]
                continue
            has_same_names = sorted(names[0]) == sorted(names[1])
            is_flat = all(
                trace.nodes[at].value.squeeze().ndim == 1
                for trace, group in zip(self._sides, groups, strict=True)
                for at in group
            )
            for trace, group, changed in zip(self._sides, groups, changes, strict=True):
                for node, at in ((trace.nodes[at], at) for at in group):
                    seed = zlib.crc32(repr((kind, node.name if has_same_names else "")).encode())
                    steps = np.random.default_rng(seed).uniform(0.1, 0.5, kind[1] if is_flat else 1)
                    changed[at] = np.broadcast_to(kind[0] + steps, kind[1]).reshape(node.value.shape)
        if changes[0]:
            yield Probe(
                *changes,
                {"kind": "weights", "names": [self._sides[0].nodes[at].name for at in sorted(changes[0])]},
            )

    # Masks.

    def _masks(self) -> Iterator[Probe]:
        ours, theirs = (
            [at for at, node in enumerate(trace.nodes) if _is_full_mask(trace, at)] for trace in self._sides
        )
        shapes = [
            [trace.nodes[at].value.shape for at in some]
            for trace, some in zip(self._sides, (ours, theirs), strict=True)
        ]
        names = [
            trace.nodes[at].name
            for trace, some in zip(self._sides, (ours, theirs), strict=True)
            for at in some
        ]
        if len(ours) != 1 or shapes[0] != shapes[1]:
            self.unprobed += names[:1]
            return
        length = shapes[0][0][-1]
        changes = [
            {at: trace.nodes[at].value * (np.arange(length) < length - 1)}
            for trace, (at,) in zip(self._sides, (ours, theirs), strict=True)
        ]

        def only_at_padding(left: Sequence[Array], right: Sequence[Array]) -> bool:
            aligned = (pair.aligned(left, right) for pair in self.pairs)
            return all(np.mean(~np.isclose(*one, 1e-6, 1e-9)) <= 1 / length for one in aligned)

        yield Probe(changes[0], changes[1], {"kind": "mask", "names": names[:1]}, only_at_padding)

    # Clamps and branches.

    def _thresholds(self) -> Iterator[Probe]:
        """A clamp that the other side has too needs no probe. The far side of a comparison always does."""
        found = [_unreached(trace) for trace in self._sides]
        for side, (trace, own, other) in enumerate(zip(self._sides, found, found[::-1], strict=True)):
            bounds = [abs(one.bound) for one in other]
            lone = [
                one
                for one in own
                if trace.nodes[one.node].op.name in _COMPARISONS
                or not np.isclose(abs(one.bound), bounds, 1e-6, 0).any()
            ]
            by_line = {trace.source(one.node): one for one in reversed(lone)}
            for line, threshold in list(by_line.items())[::-1][:_MOST_THRESHOLDS]:
                if probe := self._reaching(side, threshold):
                    yield probe
                elif 1 / _MOST_FACTOR < abs(threshold.bound) < _MOST_FACTOR:
                    self.unprobed.append(f"the bound {threshold.bound:g} at {line}")

    def _reaching(self, side: int, threshold: _Threshold) -> Probe | None:
        """A multiple of the nearest argument that takes the operand across the bound."""
        trace, arguments = self._sides[side], self.matching.arguments
        partners = {at: arguments.theirs[pair.theirs] for at, pair in arguments.whole.items()}
        pairs = {
            pair[side]: pair
            for pair in partners.items()
            if is_distinctive(self._sides[0].nodes[pair[0]].value)
        }
        before = trace.ancestors([threshold.operand])
        value = numbers(trace.nodes[threshold.operand].value)
        sizes = np.abs(value[np.isfinite(value)])
        is_beyond = abs(threshold.bound) > sizes.max(initial=0)
        needed = (
            abs(threshold.bound) / ((sizes.max() if is_beyond else np.median(sizes)) or 1)
            if threshold.bound
            else 1
        )
        factors = [2.0 ** np.ceil(np.log2(needed) + one) for one in ((1, 3) if is_beyond else (-2, -4))]
        nearest = sorted((at for at in before if at in pairs), key=lambda at: -trace.consumers[at][0])[:2]
        for at, factor in ((at, sign * factor) for factor in factors for sign in (1, -1) for at in nearest):
            if not 1 / _MOST_FACTOR <= abs(factor) <= _MOST_FACTOR:
                continue
            moved = dict(trace.rerun({at: numbers(trace.nodes[at].value) * factor}, before))[
                threshold.operand
            ]
            if np.isfinite(moved).all() and ((moved > threshold.bound) != (value > threshold.bound)).any():
                changes = [
                    {one: numbers(its.nodes[one].value) * factor}
                    for its, one in zip(self._sides, pairs[at], strict=True)
                ]
                facts = {
                    "kind": "scaled",
                    "names": [self._sides[0].nodes[pairs[at][0]].name],
                    "factor": factor,
                }
                facts |= {"bound": threshold.bound, "line": trace.source(threshold.node)}
                return Probe(
                    changes[0],
                    changes[1],
                    facts,
                    partial(self._is_beside, side, threshold, changes),
                )
        return None

    def _is_beside(self, side: int, threshold: _Threshold, changes: Sequence[Changes], *outputs: Any) -> bool:
        """Whether large inputs part the two for another reason, as masks of different sizes do."""
        trace = self._sides[side]
        node, which = trace.nodes[threshold.node], trace.nodes[threshold.node].inputs.index(threshold.operand)
        unreached = node.value if node.op.name in _COMPARISONS else lambda *operands: operands[which]
        without = list(outputs)
        without[side] = trace.outputs_with({**changes[side], threshold.node: unreached})
        before, after = gap(self.pairs, *outputs) or 0.0, gap(self.pairs, *without) or 0.0
        return abs(before - after) < 0.01 * before


def _outputs(trace: Trace, changes: Changes) -> list[Array] | None:
    """None if it cannot run again, or would have taken another way with these values."""
    if not trace.can_run or trace.is_eager:
        return None
    before = trace.ancestors(trace.looked_at)
    moved = dict(trace.rerun(changes, before)) if not changes.keys().isdisjoint(before) else {}
    if any(not agree(moved[at], trace.nodes[at].value) for at in trace.looked_at if at in moved):
        return None
    return trace.outputs_with(changes)


def _is_mask(trace: Trace, at: int) -> bool:
    readers = trace.readers(at)
    is_tested = any(not is_float(trace.nodes[one].value) for one in readers)
    return (
        "mask" in trace.nodes[at].name.lower()
        or trace.nodes[at].value.dtype == bool
        or (is_tested and is_float(trace.nodes[at].value))
    )


def _is_full_mask(trace: Trace, at: int) -> bool:
    node = trace.nodes[at]
    is_given = node.role is Role.ARGUMENT and node.name and node.value.ndim == 2 and node.value.shape[1] > 1
    return bool(
        is_given and (sample(node.value) == 1).all() and _is_mask(trace, at) and (node.value == 1).all()
    )


def _constant_weights(trace: Trace) -> dict[tuple[float, int], list[int]]:
    """By their value and size. A matrix of ones is more often a mask."""
    found: dict[tuple[float, int], list[int]] = defaultdict(list)
    for at in trace.arguments:
        value = trace.nodes[at].value
        if (
            trace.nodes[at].name
            and is_float(value)
            and value.size > 1
            and value.dtype.kind != "c"
            and not np.ptp(sample(value))
        ):
            first = float(value.flat[0])
            is_weight = (
                (value.squeeze().ndim == 1 or first == 0)
                and MASKED < first < np.inf
                and not _is_mask(trace, at)
            )
            found[first, value.size] += [at] if is_weight and (value == value.flat[0]).all() else []
    return {kind: some for kind, some in found.items() if some}


def _unreached(trace: Trace) -> list[_Threshold]:
    found = []
    for at in trace.ancestors(trace.ends):
        node = trace.nodes[at]
        data = [one for one in node.inputs if trace.nodes[trace.origin(one)].role is not Role.LITERAL]
        if not (node.op.is_clamp or node.op.name in _COMPARISONS) or node.place.is_backward or len(data) != 1:
            continue
        value = widened(trace.nodes[data[0]].value)
        if not (is_distinctive(value) and value.dtype.kind == "f"):
            continue
        bounds = [trace.nodes[one].value.flat[0] for one in node.inputs if one not in data]
        for bound in map(float, (*bounds, *(some[0] for some in node.op.settings.values()))):
            is_idle = (
                not np.ptp(node.value * 1) if node.op.name in _COMPARISONS else (node.value != bound).all()
            )
            if np.isfinite(bound) and is_idle:
                found.append(_Threshold(at, data[0], bound))
    return found
