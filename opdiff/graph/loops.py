"""Watching a long loop. Each round runs as one program beside float64, and one that stands out op by op."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opdiff.cases import Array
from opdiff.graph.control import Scan
from opdiff.graph.graph import Graph, Node
from opdiff.graph.op import is_float
from opdiff.graph.trace import roundoff_of
from opdiff.graph.value import History, Maker, Value, is_other_choice
from opdiff.judge.apart import error_of

SHORT_LOOP = 128
"""Every round of a loop of this length is run op by op. The deepest models have fewer layers."""
_FIRST_ROUNDS = 12
_ROUNDINGS = 16
"""A round that is within this many roundings of float64 needs no closer look."""
_FACTOR = 4
"""A round stands out if its error is this many times the largest before it."""


@dataclass
class LoopWatch:
    """What one run has seen of one loop's body."""

    loop: Node | None = None
    rounds: int = 0
    opened: int = 0
    """How many of the rounds were run op by op."""
    makers: Sequence[Maker | None] = ()
    """The maker of each result in the latest of those."""
    lacks_float64: bool = False
    wide: Sequence[Array] = ()
    """The results in float64 of the latest round that ran as one program."""
    _own_error: float = 0.0
    _has_seen_non_finite: bool = False
    _has_seen_choice: bool = False

    def is_due(self, number: int) -> bool:
        """Whether the round is run op by op in any case, as each power of two and the last one are."""
        length = self.loop.op.length if self.loop and isinstance(self.loop.op, Scan) else 0
        is_early = number < _FIRST_ROUNDS or (length <= SHORT_LOOP and self.opened < SHORT_LOOP)
        return is_early or number.bit_count() == 1 or number == length - 1

    def in_one_program(self, body: Graph, arguments: Sequence[Value]) -> list[Value]:
        """What a result's error gains is put down to the step that made it in an earlier round."""
        assert body.whole is not None
        reals = body.whole.real([one.real for one in arguments])
        self.wide = body.whole.wide([one.best for one in arguments]) or ()
        self.lacks_float64 |= not self.wide
        history = History.of(arguments)
        before = {one.maker.place.line: one.error for one in arguments if one.maker}
        values = []
        for real, shadow, maker in zip(reals, self.wide or [None] * len(reals), self.makers, strict=True):
            value = Value.of(real, shadow, history)
            inherited = before.get(maker.place.line, value.error) if maker else value.error
            has_grown = value.error > inherited
            values.append(value.credited(inherited, maker) if has_grown else replace(value, maker=maker))
        return values

    def stands_out(self, body: Graph, arguments: Sequence[Value], results: Sequence[Value]) -> bool:
        """Whether the latest round is the first with a NaN, an infinity or another choice, or is far off."""
        if not self._has_seen_non_finite and _all_finite(arguments) and not _all_finite(results):
            self._has_seen_non_finite = True
            return True
        pairs = zip(results, self.wide, strict=False)
        if not self._has_seen_choice and any(is_other_choice(one.real, wide) for one, wide in pairs):
            self._has_seen_choice = True
            return True
        far = [at for at, one in enumerate(results) if _is_far(one.real, one.error)]
        if not far:
            return False
        if max(results[at].error for at in far) > _FACTOR * History.of(arguments).error:
            return True
        # Where the error that it inherits is large already, only a run from the real values shows its own.
        assert body.whole is not None
        alone = body.whole.widest([one.real for one in arguments])
        errors = [(results[at].real, error_of(results[at].real, alone[at])) for at in far]
        own = max((error for real, error in errors if _is_far(real, error)), default=0.0)
        if is_new := own > _FACTOR * self._own_error:
            self._own_error = own
        return is_new


def _is_far(real: Array, error: float) -> bool:
    return error > _ROUNDINGS * roundoff_of(real.dtype.name)


def _all_finite(values: Sequence[Value]) -> bool:
    return all(np.isfinite(one.real).all() for one in values if is_float(one.real))
