"""The screen of a binade on which an op's truth is constant, and so need not be computed for each input.

Most float32 are tiny or huge, and there many functions are constant even in float64: `exp` is 1, 0 or
infinite on three binades in four.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases import Array
from opdiff.cases.memory import bits_of
from opdiff.cases.ranges import BINADE_PATTERNS, HOST_BLOCK
from opdiff.engine.exhaustive.screen import screen
from opdiff.judge import Truth
from opdiff.judge.profile import ErrorProfile

# The two ends are the proof. The others guard against a record that is wrongly called monotonic.
_PLACES = np.linspace(0, BINADE_PATTERNS - 1, 1000).astype(np.uint32)


def constant_truth(truth_of: Callable[[Array], Truth], binade: int) -> Truth | None:
    """The truth of a monotonic op on a whole binade, as one element, or None if it varies.

    A monotonic function lies between its values at the ends, so it is constant where those are equal.
    """
    truth = truth_of((_PLACES + np.uint32(binade * BINADE_PATTERNS)).view(np.float32))
    value = np.asarray(truth.value)
    if value.dtype != np.float64 or np.any(truth.undefined):
        return None
    is_constant = _is_constant(value) or np.isnan(value).all()
    return replace(truth, value=value[:1], undefined=False) if is_constant else None


class ConstantScreen:
    """Where the results are as constant as the truth, a block's first element stands for all of them."""

    def __init__(self, truth: Truth, safe: float) -> None:
        self.truth, self._safe = truth, safe
        self._seen: dict[bytes, list[ErrorProfile] | None] = {}

    def passes(self, results: Sequence[Array], first_pattern: int, profiles: Sequence[ErrorProfile]) -> bool:
        """Whether the whole block passes. Only then is it entered in `profiles`."""
        for result in results:
            if result.dtype != np.float32 or result.shape != (HOST_BLOCK,) or not _is_constant(result):
                return False
        singles = self._profiles_of([result[:1] for result in results])
        if singles is None:
            return False
        for profile, single in zip(profiles, singles, strict=True):
            ((ulp, _),) = single.binades.values()
            profile.note_worst(ulp, first_pattern)
            profile.beyond += HOST_BLOCK * single.beyond
        return True

    def _profiles_of(self, firsts: Sequence[Array]) -> list[ErrorProfile] | None:
        """Of one result from each side, or None if they are doubtful. Most blocks repeat the last one's."""
        key = b"".join(first.tobytes() for first in firsts)
        if key not in self._seen:
            singles = [ErrorProfile() for _ in firsts]
            doubtful = screen(firsts, self.truth, self._safe, 0, singles)
            self._seen[key] = None if len(doubtful) else singles
        return self._seen[key]


def _is_constant(array: Array) -> bool:
    """In every bit, so that -0 is not 0."""
    bits = bits_of(array)
    return bool(bits.min() == bits.max())
