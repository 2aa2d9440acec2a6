"""Going through a port from first value to last, and putting the original's in wherever it departs."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from opdiff.cases import Array
from opdiff.port.candidates import Site, Substitution, site_of
from opdiff.port.constants import is_rounding
from opdiff.port.cures import cure_of
from opdiff.port.matching import Matching
from opdiff.port.search import WINDOW, Found, Search
from opdiff.port.slip import Slip, blame_the_caller, describe, unresolved
from opdiff.port.stretch import Stretch
from opdiff.port.values import is_float, numbers

_MOST_FAILURES = 3
_MOST_NEAR = 3
_VAGUE = ("differs", "extra step", "missing step", "other operand")


@dataclass(frozen=True)
class Patch:
    substitution: Substitution
    before: Array
    slip: Slip | None
    """None if it only makes up for a rounded constant."""

    def applied(self, value: Array) -> Array:
        """As a correction, so that what an earlier slip has changed in `value` stays."""
        wanted = self.substitution.value
        if not is_float(wanted):
            return wanted
        moved = numbers(value) + (numbers(wanted) - numbers(self.before))
        return np.where(np.isfinite(moved) & (value != self.before), moved, numbers(wanted))


def _is_repeat(vague: Slip, other: Slip) -> bool:
    if other.reason in _VAGUE:
        return vague.source == other.source or (other.reason == "differs" and vague.source in other.lines)
    return vague.source == other.source or (vague.reason == "differs" and other.source in vague.lines)


class Repair:
    """Only the window after a slip is computed twice, so the time grows with the number of values."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._port = matching, matching.port
        self.patches: list[Patch] = []
        self.slips: list[Slip] = []
        """One for each line and kind, however many layers repeat it."""
        self._sites: dict[Site, Slip | None] = {}
        self._wrong: dict[int, Slip] = {}
        """The values before a substitution, which stay wrong. A backward pass reads them again."""
        self._given: dict[tuple[int, int | None], Array] = {}
        """By node and reader. With no reader, it is the node's own value."""
        self._failed_at: dict[int, int] = {}
        """For a node that follows a search that failed, the depth at that search."""
        self._waiting: list[int] = []
        self._stale: set[int] = set()

    def run(self, outputs: Collection[int], last_resort: Sequence[Substitution]) -> None:
        """`outputs` are the nodes of those that differ, and `last_resort` pairs them with the original's."""
        self._waiting = self._port.ancestors(outputs)
        relevant, failures, previous = set(self._waiting), 0, None
        while self._waiting:
            if (at := heapq.heappop(self._waiting)) == previous and at not in self._stale:
                continue
            self._refresh(previous := at)
            if at not in relevant or not self._is_due(at, at in outputs):
                continue
            ends = [one for one in last_resort if one.ours == at]
            if found := self._search(at, ends, failures < _MOST_FAILURES):
                failures, previous = 0, None
                self._patch(found, site_of(self._matching, found.ours, found.theirs))
                heapq.heappush(self._waiting, at)
            else:
                failures, self._failed_at[at] = failures + 1, max(self._matching.depth[at], 1)

    def _search(self, at: int, ends: Sequence[Substitution], makes_trials: bool) -> Substitution | None:
        matching = self._matching
        search = Search(matching, at, set(self._sites))
        for near in islice(search.nearly_matched(), _MOST_NEAR):
            if is_rounding(Stretch.before(matching, near)):
                return near
        sure, weak, is_likely = search.run() if makes_trials else Found()
        later = sure or search.at_the_end(ends)
        if not (weak and later):
            return weak or later
        # One slip is likelier than two, unless the earlier one has more to show for itself.
        if cure_of(Stretch.before(matching, later)):
            return later
        return weak if is_likely or cure_of(Stretch.before(matching, weak)) else later

    def _refresh(self, at: int) -> None:
        port, matching = self._port, self._matching
        node = port.nodes[at]
        if at in self._stale and (at, None) not in self._given:
            node.value = port.steps[at](
                *(self._given.get((one, at), port.nodes[one].value) for one in node.inputs)
            )
            matching.examine(at)
            self._make_stale(port.consumers[at])
        self._stale.discard(at)
        matching.update_depth(at)
        self._failed_at[at] = max(
            (self._failed_at.get(one, 0) for one in node.inputs if matching.depth[one]), default=0
        )

    def _make_stale(self, places: Sequence[int]) -> None:
        for at in set(places) - self._stale:
            self._stale.add(at)
            heapq.heappush(self._waiting, at)

    def _is_due(self, at: int, is_output: bool) -> bool:
        depth, failed_at = self._matching.depth[at], self._failed_at[at]
        return depth >= failed_at + WINDOW or (
            is_output and (at, None) not in self._given and (depth > 0 or not self._matching.is_output(at))
        )

    def _patch(self, found: Substitution, site: Site) -> None:
        port, stretch = self._port, Stretch.before(self._matching, found)
        node = port.nodes[found.ours]
        slip = self._slip_of(stretch, site)
        self._sites[site] = slip
        self.patches.append(Patch(found, node.value, slip))
        if slip:
            self._wrong |= {
                at: slip
                for at in stretch.ours
                if at != found.ours and at not in self._matching.twins and port.nodes[at].counts
            }
        self._given |= {(found.ours, reader): found.value for reader in found.readers or (None,)}
        if found.readers is None:
            node.value = found.value
            self._matching.accept(found.ours, found.theirs)
        self._make_stale(found.readers or port.consumers[found.ours])

    def _slip_of(self, stretch: Stretch, site: Site) -> Slip | None:
        if earlier := next((self._wrong[at] for at in stretch.ours if at in self._wrong), None):
            return earlier
        if is_rounding(stretch):
            return None
        slip = (
            self._sites.get(site)
            if self._port.nodes[stretch.end].counts and stretch.end not in self._matching.twins
            else None
        )
        slip = slip or describe(stretch)
        # What only collects or picks from earlier values, at an output, shows what is left of earlier slips.
        is_output = any(self._port.origin(one.node) == stretch.end for one in self._port.outputs)
        only_collects = is_output and not any(node.counts for node in stretch.unmatched.values())
        if self.slips and only_collects and slip.reason in ("differs", "other indices"):
            return self.slips[-1]
        return self._counted(slip)

    def _counted(self, slip: Slip) -> Slip:
        same = next((one for one in self.slips if one.key == slip.key), None)
        if same is None:
            self.slips.append(same := slip)
        same.places += 1
        same.stacks.add(self._port.nodes[slip.ours].stack)
        if "argument" in slip.facts:
            same.arguments[slip.facts["argument"]] = None
        return same

    def name_the_rest(self, outputs: Collection[int]) -> None:
        """For outputs that still differ: the first value on the way to each that nothing could mend."""
        for at in outputs:
            slip = unresolved(self._matching, at)
            known = self._wrong.get(slip.ours) or next(
                (one for one in self.slips if one.source == slip.source), None
            )
            if not known:
                self._counted(slip)
        self._merge_repeats()
        for slip in self.slips:
            blame_the_caller(self._port, slip)

    def _merge_repeats(self) -> None:
        """A vague slip that shares its lines with another is that one again, in another layer or step."""
        for slip in [one for one in reversed(self.slips) if one.reason in _VAGUE]:
            if cause := next((one for one in self.slips if one is not slip and _is_repeat(slip, one)), None):
                cause.places += slip.places
                self.slips.remove(slip)
                self.patches = [replace(one, slip=cause) if one.slip is slip else one for one in self.patches]
