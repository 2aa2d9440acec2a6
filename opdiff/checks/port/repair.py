"""Going through a port from first value to last, and putting the original's in wherever it departs."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.constants import is_rounding
from opdiff.checks.port.mistake import Mistake, blame_the_caller, describe, unresolved
from opdiff.checks.port.remedies import remedy_for
from opdiff.checks.port.segment import Segment
from opdiff.graph import is_float
from opdiff.graph.alignment.candidates import Site, Substitution, site_of
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.search import WINDOW, Candidate, Search
from opdiff.graph.values import numbers, similarity

_MOST_FAILURES = 3
_MOST_NEAR = 3
_MOST_LOOKED_AT, _MOST_REMEDIED, _ALIKE = 400, 40, 0.9
_SURE = ("epsilon", "function", "meaning", "setting", "ddof", "epsilon inside", "epsilon outside")
"""The remedies that no accident of algebra offers."""
_VAGUE = ("differs", "extra step", "missing step", "other operand")


@dataclass(frozen=True)
class Patch:
    substitution: Substitution
    before: Array
    mistake: Mistake | None
    """None if it only makes up for a rounded constant."""

    def applied(self, value: Array) -> Array:
        """The value with this patch added, so that what an earlier mistake has changed in it stays."""
        wanted = self.substitution.value
        if not is_float(wanted):
            return wanted
        moved = numbers(value) + (numbers(wanted) - numbers(self.before))
        return np.where(np.isfinite(moved) & (value != self.before), moved, numbers(wanted))


def _is_repeat(vague: Mistake, other: Mistake) -> bool:
    if other.reason in _VAGUE:
        return vague.source == other.source or (other.reason == "differs" and vague.source in other.lines)
    return vague.source == other.source or (vague.reason == "differs" and other.source in vague.lines)


class Repair:
    """Only the window after a mistake is computed twice, so the time grows with the number of values."""

    def __init__(self, matching: Matching) -> None:
        self._matching, self._port = matching, matching.port
        self.patches: list[Patch] = []
        self.mistakes: list[Mistake] = []
        """There is one for each line and kind, however many layers repeat it."""
        self._sites: dict[Site, Mistake | None] = {}
        self._depths: dict[Site, int] = {}
        self._wrong: dict[int, Mistake] = {}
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
        search = Search(self._matching, at, self._depths)
        found = self._likeliest(search, ends, makes_trials)
        is_new = (
            found and makes_trials and site_of(self._matching, found.ours, found.theirs) not in self._sites
        )
        return self._first_of_two(search, found) if found and is_new else found

    def _first_of_two(self, search: Search, found: Substitution) -> Substitution:
        """Nothing matches after a mistake that another follows at once. Only its remedy shows it."""
        segment = Segment.before(self._matching, found)
        if not self._port.nodes[found.ours].counts or remedy_for(segment) or is_rounding(segment):
            return found
        values = ((one, self._port.nodes[one.ours]) for one in islice(search.before(found), _MOST_LOOKED_AT))
        alike = (
            one
            for one, node in values
            if node.counts and one.readers is None and similarity(node.value, one.value) > _ALIKE
        )
        for earlier in islice(alike, _MOST_REMEDIED):
            part = Segment.before(self._matching, earlier)
            if (remedy := remedy_for(part)) and remedy.reason in _SURE and not is_rounding(part):
                return earlier
        return found

    def _likeliest(
        self, search: Search, ends: Sequence[Substitution], makes_trials: bool
    ) -> Substitution | None:
        matching = self._matching
        for near in islice(search.nearly_matched(), _MOST_NEAR):
            if is_rounding(Segment.before(matching, near)):
                return search.before_opaque_step(near) or near
        certain, doubtful, is_likely = search.run() if makes_trials else Candidate()
        certain = certain or search.at_the_end(ends)
        if not (doubtful and certain):
            found = doubtful or certain
            return found and (search.before_opaque_step(found) or found)
        # One mistake is likelier than two, unless the earlier one has more to show for itself.
        if remedy_for(Segment.before(matching, certain)):
            return certain
        return doubtful if is_likely or remedy_for(Segment.before(matching, doubtful)) else certain

    def _refresh(self, at: int) -> None:
        port, matching = self._port, self._matching
        node = port.nodes[at]
        if at in self._stale and (at, None) not in self._given:
            node.value = port.nodes[at].wide(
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
        port, segment = self._port, Segment.before(self._matching, found)
        node = port.nodes[found.ours]
        mistake = self._mistake_of(segment, site)
        self._sites[site] = mistake
        self._depths.setdefault(site, self._matching.depth[found.ours])
        self.patches.append(Patch(found, node.value, mistake))
        if mistake:
            self._wrong |= {
                at: mistake
                for at in segment.ours
                if at != found.ours and at not in self._matching.matches and port.nodes[at].counts
            }
        self._given |= {(found.ours, reader): found.value for reader in found.readers or (None,)}
        if found.readers is None:
            node.value = found.value
            self._matching.accept(found.ours, found.theirs)
        self._make_stale(found.readers or port.consumers[found.ours])

    def _mistake_of(self, segment: Segment, site: Site) -> Mistake | None:
        if earlier := next((self._wrong[at] for at in segment.ours if at in self._wrong), None):
            return earlier
        if is_rounding(segment):
            return None
        mistake = (
            self._sites.get(site)
            if self._port.nodes[segment.end].counts and segment.end not in self._matching.matches
            else None
        )
        mistake = mistake or describe(segment)
        # An output that only collects or picks from earlier values shows what is left of earlier mistakes.
        is_output = any(self._port.origin(one.node) == segment.end for one in self._port.outputs)
        only_collects = is_output and not any(node.counts for node in segment.unmatched.values())
        if self.mistakes and only_collects and mistake.reason in ("differs", "other indices"):
            return self.mistakes[-1]
        return self._counted(mistake)

    def _counted(self, mistake: Mistake) -> Mistake:
        same = next((one for one in self.mistakes if one.key == mistake.key), None)
        if same is None:
            self.mistakes.append(same := mistake)
        same.places += 1
        same.stacks.add(self._port.nodes[mistake.ours].place.stack)
        if "argument" in mistake.facts:
            same.arguments[mistake.facts["argument"]] = None
        return same

    def name_the_rest(self, outputs: Collection[int]) -> None:
        """For outputs that still differ: the first value on the way to each that nothing could correct."""
        for at in outputs:
            mistake = unresolved(self._matching, at)
            known = self._wrong.get(mistake.ours) or next(
                (one for one in self.mistakes if one.source == mistake.source), None
            )
            if not known:
                self._counted(mistake)
        self._merge_repeats()
        for mistake in self.mistakes:
            blame_the_caller(self._port, mistake)

    def _merge_repeats(self) -> None:
        """A vague mistake that shares its lines with another is that one again, in another layer or step."""
        for mistake in [one for one in reversed(self.mistakes) if one.reason in _VAGUE]:
            if cause := next(
                (one for one in self.mistakes if one is not mistake and _is_repeat(mistake, one)), None
            ):
                cause.places += mistake.places
                self.mistakes.remove(mistake)
                self.patches = [
                    replace(one, mistake=cause) if one.mistake is mistake else one for one in self.patches
                ]
