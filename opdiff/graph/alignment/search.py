"""Finding where a segment of unmatched values starts to be wrong.

A value of the original is put in place of one of the port's. If later values then match again, the two
correspond, and whatever differs lies at or before that place.
"""

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Role, is_float
from opdiff.graph.alignment.candidates import Candidates, Site, Substitution, ranks_of
from opdiff.graph.alignment.layouts import layout_of
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.values import agree, is_distinctive, scale_of
from opdiff.judge.apart import norm_apart

WINDOW = 40
"""A chain of this many unmatched values is searched. Two ways to write one thing rejoin far sooner."""
_HORIZON = 10
"""A trial is dropped if nothing matches within this many steps."""
_CONVINCING = 10
"""So many new matches end the search."""
_MOST_TRIALS, _FURTHER_TRIALS, _MOST_REFINEMENTS = 1500, 300, 400
_MOST_NODES = 600
_MOST_ROUNDINGS, _MOST_SLACK = 256, 0.1
"""How far a value may be from one that it nearly matches."""


class Candidate(NamedTuple):
    """What the trials of a search have found."""

    certain: Substitution | None = None
    doubtful: Substitution | None = None
    """Only a few values match after it, which may be an accident of algebra."""
    is_likely: bool = False
    """Whether the doubtful one brings a value that the port lacks, or an argument in another's place."""


class Search:
    """A search among the unmatched values that lead to the node `end`."""

    def __init__(self, matching: Matching, end: int, known: Mapping[Site, int]) -> None:
        """`known` has the sites of earlier substitutions, which repeat from layer to layer."""
        self._matching, self._port, self._original = matching, matching.port, matching.original
        floor = matching.depth[end] - WINDOW
        self._places = self._port.ancestors(
            [end], lambda at: at not in matching.matches and not 0 < matching.depth[at] <= floor
        )
        self._ours = ranks_of(self._port, self._places, matching.matches)
        self._theirs = ranks_of(self._original, self._their_places(), matching.covered)
        self._their_outputs = set(
            self._original.ancestors(
                self._original.ends,
                lambda at: self._original.nodes[at].role is Role.MOVE,
            )
        )
        self._our_outputs = {one.node for one in self._port.outputs if not self._port.consumers[one.node]}
        self._candidates = Candidates(matching, self._ours, self._theirs, known)

    def _their_places(self) -> list[int]:
        """The original's unmatched values after the segment's start, with what else they read."""
        original, covered = self._original, self._matching.covered
        starts = {match for at in self._places for match in self._matching.matches.get(at, ())}
        waiting = sorted(starts or {at for at in original.arguments if at not in covered})
        found: set[int] = set()
        while waiting and len(found) < _MOST_NODES:
            if (at := heapq.heappop(waiting)) not in found:
                found.add(at)
                for later in original.consumers[at]:
                    if later not in covered or original.nodes[later].role is Role.MOVE:
                        heapq.heappush(waiting, later)
        read = original.ancestors(sorted(found - covered), lambda at: at not in covered, 3 * _MOST_NODES)
        return sorted({*found, *read})

    def run(self) -> Candidate:
        moved = next(filter(None, map(self._moved_epsilon, self._places)), None)
        return Candidate(certain=moved) if moved else self._by_trials()

    def at_the_end(self, options: Sequence[Substitution]) -> Substitution | None:
        """For an output, after which nothing can match: the original's, or the earliest that gives it."""
        for found in options:
            is_near = found.theirs in self._theirs and self._ours[found.ours] <= _HORIZON
            if is_near and not agree(self._port.nodes[found.ours].value, found.value):
                return self._with_fewest_readers(self._earliest(found))
        return None

    def _moved_epsilon(self, at: int) -> Substitution | None:
        """An epsilon on the other side of a root. Trials would find one step too many and one too few."""
        nodes, matching = self._port.nodes, self._matching
        if nodes[at].op.name != "add" or at in matching.matches:
            return None
        x, epsilon = sorted(
            (nodes[one] for one in nodes[at].inputs), key=lambda one: one.role is Role.LITERAL
        )
        roots = [one for one in self._port.consumers[at] if nodes[one].op.name in ("sqrt", "rsqrt")]
        if epsilon.value.size != 1 or not is_float(x.value) or not (x.op.name == "sqrt" or roots):
            return None
        if x.op.name == "sqrt":
            end, root = at, np.sqrt(x.value**2 + epsilon.value)
        else:
            end, root = roots[0], np.sqrt(x.value) + epsilon.value
        value = np.asarray(1 / root if nodes[end].op.name == "rsqrt" else root)
        matches = [
            one for one in (*matching.find(root), *matching.find(1 / root)) if one not in matching.covered
        ]
        return (
            Substitution(end, matches[0], value) if matches and not agree(nodes[end].value, value) else None
        )

    def _by_trials(self) -> Candidate:
        """A few matches can be an accident of algebra, so a doubtful result is not taken at once."""
        best, score, last = None, (False, 2), _MOST_TRIALS
        for number, trial in enumerate(self._candidates.among(self._places, list(self._theirs))):
            if number >= last:
                break
            if not next(self._matches_gained(trial, _HORIZON), None):
                continue
            if self._candidates.is_known(trial.ours, trial.theirs):
                return Candidate(certain=self._with_fewest_readers(trial))
            gained = (
                [] if (is_evident := self._is_evident(trial)) else list(self._matches_gained(trial, WINDOW))
            )
            if is_evident or len(gained) >= _CONVINCING or self._port.origin(self._places[-1]) in gained:
                return Candidate(self._refined(trial), None if is_evident else best and self._refined(best))
            # A value that is matched already gains a few more by chance most easily.
            is_new = self._original.origin(trial.theirs) not in self._matching.covered
            is_swap = self._port.is_argument(trial.ours) and self._original.is_argument(trial.theirs)
            if (new_score := (is_new or (is_swap and len(gained) > 1), len(gained))) > score:
                best, score, last = trial, new_score, min(last, number + _FURTHER_TRIALS)
        return Candidate(doubtful=best and self._refined(best), is_likely=score[0])

    def _refined(self, found: Substitution) -> Substitution:
        return self._with_fewest_readers(self._earliest(self._before_clamp(found)))

    def _before_clamp(self, found: Substitution) -> Substitution:
        """A ReLU's result can stand in for its input if the port has one next, but is the wrong partner."""
        node, gains = self._original.nodes[found.theirs], None
        inputs = [at for at in node.inputs[:1] if at in self._theirs and at not in self._matching.covered]
        for trial in self._candidates.among([found.ours], inputs if node.counts else []):
            gains = gains or len([*self._matches_gained(found, _HORIZON)])
            if len([*self._matches_gained(trial, _HORIZON)]) > gains:
                return trial
        return found

    def nearly_matched(self) -> Iterator[Substitution]:
        """The first values after a rounded one that are the original's but for that rounding.

        An unpaired argument may have been computed as it was loaded, as a folded batch norm is. A step of
        either side may have no form in float64.
        """
        nodes, roundoffs = self._port.nodes, dict[int, float]()
        others = (self._original.nodes[at] for at in self._theirs if at not in self._matching.covered)
        theirs = {one.value.size: one.roundoff for one in others if one.inputs and one.roundoff}
        for at in (at for at in self._places if at not in self._matching.matches):
            node, source = nodes[at], self._port.origin(at)
            if source in self._matching.arguments.our_rest and is_distinctive(node.value):
                roundoffs[at] = nodes[source].leeway
            elif inherited := [roundoffs[one] for one in node.inputs if one in roundoffs]:
                roundoffs[at] = max(inherited)
            own = node.roundoff or theirs.get(node.value.size, 0.0)
            if node.counts and (roundoff := max(roundoffs.get(at, 0.0), own)):
                slack = min(_MOST_ROUNDINGS * roundoff, _MOST_SLACK) * scale_of(node.value)
                yield from islice(self._nearly_equal(at, slack, self._matching.covered), 1)

    def before_opaque_step(self, found: Substitution) -> Substitution | None:
        """A step with no float64 form excuses only its own rounding. Its operands must match exactly.

        This gives an operand of such a step on either side that only nearly matches.
        """
        port, original, matches = self._port, self._original, self._matching.matches
        step, other = port.nodes[port.origin(found.ours)], original.nodes[original.origin(found.theirs)]
        ours = set(map(port.origin, step.inputs)) if step.roundoff else set()
        theirs = set(map(original.origin, other.inputs)) - self._matching.covered if other.roundoff else set()
        for at in (
            port.ancestors([found.ours], lambda one: one not in matches)[-2::-1] if ours or theirs else ()
        ):
            node = port.nodes[at]
            if node.counts and at not in matches and not node.roundoff:
                near = self._nearly_equal(at, _MOST_SLACK * scale_of(node.value), set())
                wanted = (
                    one for one in near if one.theirs < found.theirs and (at in ours or one.theirs in theirs)
                )
                if nearest := min(wanted, key=lambda one: norm_apart(node.value, one.value), default=None):
                    return self._earliest(nearest)
        return None

    def _nearly_equal(self, at: int, slack: float, taken: Container[int]) -> Iterator[Substitution]:
        mine = self._port.nodes[at].value
        for theirs in self._matching.find(mine, slack):
            other = self._original.nodes[theirs].value
            if theirs not in taken and (layout := layout_of(mine, other, slack)):
                yield Substitution(at, theirs, layout.arranged(other, mine.shape))

    def _is_evident(self, trial: Substitution) -> bool:
        """Whether the two correspond as arguments that lack a partner, or as nearly equal values."""
        mine = self._port.nodes[trial.ours].value
        is_nearly_equal = is_distinctive(mine) and agree(mine, trial.value, tolerance=1e-5)
        return is_nearly_equal or self._candidates.are_unpaired(trial.ours, trial.theirs)

    def _changed(self, trial: Substitution, last: int, horizon: int) -> Iterator[tuple[int, Array]]:
        """The new value of each later node in the segment, for up to `horizon` computed steps."""
        values: dict[int, Array] = {}
        steps = {trial.ours: 0}
        for at in (at for at in self._places if trial.ours < at <= last and at not in self._matching.matches):
            node = self._port.nodes[at]
            changed = {one: values[one] for one in node.inputs if one in values}
            if trial.ours in node.inputs and (trial.readers is None or at in trial.readers):
                changed[trial.ours] = trial.value
            if not changed:
                continue
            steps[at] = max(steps[one] for one in changed) + (
                node.role is Role.COMPUTE and is_float(node.value)
            )
            if steps[at] <= horizon:
                operands = (changed.get(one, self._port.nodes[one].value) for one in node.inputs)
                values[at] = self._port.nodes[at].wide(*operands)
                yield at, values[at]

    def _matches_gained(self, trial: Substitution, horizon: int) -> Iterator[int]:
        """The nodes that now match something new, which the original computes after its value."""
        start = self._original.origin(trial.theirs)
        for at, value in self._changed(trial, self._places[-1], horizon):
            source = self._port.origin(at)
            # A fused projection only matches once it is split.
            is_piece = source > trial.ours and value.size < self._port.nodes[source].value.size
            matches = (
                self._matching.find(value) if is_piece or self._port.nodes[at].role is Role.COMPUTE else []
            )
            if at in self._our_outputs and not self._their_outputs & set(matches):
                continue  # An output that equals some value on the original's way is not corrected.
            if matches and matches[0] > start and matches[0] not in self._matching.covered:
                yield at

    def before(self, found: Substitution) -> Iterator[Substitution]:
        """The substitutions within the segment that ends in this one."""
        matches, covered = self._matching.matches, self._matching.covered
        ours = self._port.ancestors([found.ours], lambda at: at in self._ours and at not in matches)
        theirs = self._original.ancestors([found.theirs], lambda at: at in self._theirs and at not in covered)
        return self._candidates.among(
            [at for at in ours if at in self._ours][:-1], [at for at in theirs if at in self._theirs]
        )

    def _earliest(self, found: Substitution) -> Substitution:
        """An earlier substitution that gives the same value at that place, if there is one."""
        for trial in islice(self.before(found), _MOST_REFINEMENTS):
            value = dict(self._changed(trial, found.ours, WINDOW)).get(found.ours)
            if value is not None and agree(value, found.value):
                return self._earliest(trial)
        return found

    def _with_fewest_readers(self, found: Substitution) -> Substitution:
        """A value may feed a branch that lacks a step, and also a residual that is right without it."""
        for reader in found.readers if found.readers and found.readers[1:] else ():
            fewer = replace(found, readers=tuple(at for at in found.readers or () if at != reader))
            if len([*self._matches_gained(fewer, WINDOW)]) > len([*self._matches_gained(found, WINDOW)]):
                found = fewer
        return found
