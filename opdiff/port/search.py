"""Finding where a stretch of unmatched values starts to be wrong.

A value of the original is put in place of one of the port's. If later values then match again, the two
correspond, and whatever differs lies at or before that place.
"""

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from opdiff.cases import Array
from opdiff.port.candidates import Candidates, Site, Substitution, ranks_of, site_of
from opdiff.port.matching import Matching
from opdiff.port.trace import Role
from opdiff.port.values import agree, is_float, is_telling

WINDOW = 40
"""A chain of this many unmatched values is searched. Two ways to write one thing rejoin far sooner."""
_HORIZON = 10
"""A trial is dropped if nothing matches within this many steps."""
_CONVINCING = 10
"""So many new matches end the search."""
_MOST_TRIALS, _FURTHER_TRIALS, _MOST_REFINEMENTS = 1500, 300, 400
_MOST_NODES = 600


class Search:
    """Over the unmatched values that lead to the node `end`."""

    def __init__(self, matching: Matching, end: int, known: Collection[Site]) -> None:
        """`known` has the sites of earlier substitutions, which repeat from layer to layer."""
        self._matching, self._port, self._original = matching, matching.port, matching.original
        floor = matching.depth[end] - WINDOW
        self._places = self._port.ancestors(
            [end], lambda at: at not in matching.twins and not 0 < matching.depth[at] <= floor
        )
        self._ours = ranks_of(self._port, self._places, matching.twins)
        self._theirs = ranks_of(self._original, self._their_places(), matching.covered)
        self._candidates = Candidates(matching, self._ours, self._theirs, known)

    def _their_places(self) -> list[int]:
        """The original's unmatched values after the stretch's start, with what else they read."""
        original, covered = self._original, self._matching.covered
        starts = {twin for at in self._places for twin in self._matching.twins.get(at, ())}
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

    def run(self) -> Substitution | None:
        return next(filter(None, map(self._moved_epsilon, self._places)), None) or self._by_trials()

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
        if nodes[at].op != "add" or at in matching.twins:
            return None
        x, epsilon = sorted(
            (nodes[one] for one in nodes[at].inputs), key=lambda one: one.role is Role.LITERAL
        )
        roots = [one for one in self._port.consumers[at] if nodes[one].op in ("sqrt", "rsqrt")]
        if epsilon.value.size != 1 or not is_float(x.value) or not (x.op == "sqrt" or roots):
            return None
        if x.op == "sqrt":
            end, root = at, np.sqrt(x.value**2 + epsilon.value)
        else:
            end, root = roots[0], np.sqrt(x.value) + epsilon.value
        value = np.asarray(1 / root if nodes[end].op == "rsqrt" else root)
        twins = [
            one for one in (*matching.find(root), *matching.find(1 / root)) if one not in matching.covered
        ]
        return Substitution(end, twins[0], value) if twins and not agree(nodes[end].value, value) else None

    def _by_trials(self) -> Substitution | None:
        """A few matches can be an accident of algebra, so a weak result is not taken at once."""
        best, most, last = None, 0, _MOST_TRIALS
        for number, trial in enumerate(self._candidates.among(self._places, list(self._theirs))):
            if number >= last:
                break
            if not next(self._matches_gained(trial, _HORIZON), None):
                continue
            if site_of(self._matching, trial.ours, trial.theirs) in self._candidates.known:
                return self._with_fewest_readers(trial)
            if self._is_evident(trial):
                return self._with_fewest_readers(self._earliest(trial))
            gained = list(self._matches_gained(trial, WINDOW))
            if len(gained) > most:
                best, most, last = trial, len(gained), min(last, number + _FURTHER_TRIALS)
            if most >= _CONVINCING or self._port.origin(self._places[-1]) in gained:
                break
        return best and self._with_fewest_readers(self._earliest(best))

    def _is_evident(self, trial: Substitution) -> bool:
        """Whether the two correspond as arguments that lack a partner, or as nearly equal values."""
        mine = self._port.nodes[trial.ours].value
        is_nearly_equal = is_telling(mine) and agree(mine, trial.value, tolerance=1e-5)
        return is_nearly_equal or self._candidates.are_unpaired(trial.ours, trial.theirs)

    def _changed(self, trial: Substitution, last: int, horizon: int) -> Iterator[tuple[int, Array]]:
        """The new value of each later node in the stretch, for up to `horizon` computed steps."""
        values: dict[int, Array] = {}
        steps = {trial.ours: 0}
        for at in (at for at in self._places if trial.ours < at <= last and at not in self._matching.twins):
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
                values[at] = self._port.steps[at](*operands)
                yield at, values[at]

    def _matches_gained(self, trial: Substitution, horizon: int) -> Iterator[int]:
        """The computed nodes that now match something new, which the original computes after its value."""
        start = self._original.origin(trial.theirs)
        for at, value in self._changed(trial, self._places[-1], horizon):
            twins = self._matching.find(value) if self._port.nodes[at].role is Role.COMPUTE else []
            if twins and twins[0] > start and twins[0] not in self._matching.covered:
                yield at

    def _earliest(self, found: Substitution) -> Substitution:
        """An earlier substitution that gives the same value at that place, if there is one."""
        twins, covered = self._matching.twins, self._matching.covered
        ours = self._port.ancestors([found.ours], lambda at: at in self._ours and at not in twins)
        theirs = self._original.ancestors([found.theirs], lambda at: at in self._theirs and at not in covered)
        earlier = self._candidates.among(
            [at for at in ours if at in self._ours][:-1], [at for at in theirs if at in self._theirs]
        )
        for trial in islice(earlier, _MOST_REFINEMENTS):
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
