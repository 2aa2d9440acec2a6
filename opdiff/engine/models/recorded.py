"""The equations of a dump, found by their values, since another JAX may trace a function into others."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from opdiff.cases import WHOLE_MODEL, Array, dtype_of, identical, in_pieces
from opdiff.checks.kernel.facts import Facts
from opdiff.engine.models.encoding import facts_from_json
from opdiff.errors import Refusal
from opdiff.graph.program import types_of
from opdiff.judge import Status
from opdiff.judge.apart import harmful, norm_apart
from opdiff.store import Outcome, Record

_MOST_TRIES = 32


@dataclass(frozen=True, eq=False)
class RecordedEquation:
    record: Record
    facts: Facts

    @property
    def inputs(self) -> list[Array]:
        return [one[0, ...] for one in self.record.inputs]

    @property
    def references(self) -> list[Array]:
        assert self.record.equation is not None
        return [one[0, ...] for one in self.record.equation.references]

    @property
    def outputs(self) -> list[Array]:
        """The outputs of the user's own program, or of its export if the dump has no others."""
        assert self.record.equation is not None
        return [one[0, ...] for one in self.record.equation.live or self.record.outcome.outputs]

    def as_baseline_of(self, record: Record, outputs: Sequence[Array] | None = None) -> Record:
        """A fresh record, with this one's outputs or the given ones as its stored outcome."""
        assert self.record.equation is not None
        site, draws = self.record.site, tuple(one[None] for one in outputs or self.outputs)
        if self.record.equation.live:
            site = replace(site, runner=site.runner.replace(":export", ":jit"))
        return replace(
            record, site=site, outcome=Outcome(Status.RECORDED, draws) if draws else self.record.outcome
        )


class Recorded:
    def __init__(self, records: Iterable[Record]) -> None:
        every = [
            RecordedEquation(one, facts_from_json(one.equation.facts)) for one in records if one.equation
        ]
        every = [one for one in every if one.facts.is_equation]
        *steps, self.whole = sorted(every, key=lambda one: one.facts.number)
        if self.whole.facts.primitive != WHOLE_MODEL:
            raise Refusal("the dump holds only some of its model's equations. Record it without filters.")
        self.rounds = {
            tuple(one.facts.rounds[:depth]) for one in steps for depth in range(len(one.facts.rounds) + 1)
        }
        """The rounds of loops that were run op by op."""
        # Both keep the order of the run. Dictionaries serve as ordered sets.
        self._by_types: dict[Any, dict[RecordedEquation, None]] = defaultdict(dict)
        self._by_bits: dict[Any, list[RecordedEquation]] = defaultdict(list)
        self._values: set[bytes] = set()
        for step in (one for one in steps if one.outputs):
            digests = tuple(map(_digest, step.inputs))
            self._by_types[step.facts.primitive, types_of(step.inputs)][step] = None
            self._by_bits[step.facts.primitive, digests].append(step)
            self._values.update(digests, map(_digest, step.outputs))

    def has(self, value: Array) -> bool:
        return _digest(value) in self._values

    def take(
        self, primitive: str, params: Mapping[str, Any], inputs: Sequence[Array]
    ) -> RecordedEquation | None:
        """The first unused equation on these operands, or else on nearly these."""
        unused, params = self._by_types[primitive, types_of(inputs)], json.loads(json.dumps(params))

        def fits(step: RecordedEquation) -> bool:
            # A version may add a parameter.
            return step in unused and all(
                params.get(key, one) == one for key, one in step.facts.params.items()
            )

        same = filter(fits, self._by_bits[primitive, tuple(map(_digest, inputs))])
        near = (
            one for one in islice(filter(fits, unused), _MOST_TRIES) if all(map(_is_near, inputs, one.inputs))
        )
        if found := next(same, None) or next(near, None):
            del unused[found]
        return found


def _digest(array: Array) -> bytes:
    """Of its elements alone, so that a reshaped value is the same value."""
    digest = hashlib.sha256()
    for (piece,) in in_pieces(array):
        digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.digest()


def _is_near(ours: Array, theirs: Array) -> bool:
    dtype = dtype_of(ours)
    return identical(ours, theirs) or (dtype.is_inexact and norm_apart(ours, theirs) < harmful(dtype))
