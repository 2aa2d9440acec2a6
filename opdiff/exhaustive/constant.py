"""Binades on which an op's truth is constant, so that it need not be computed for each input.

Most float32 are tiny or huge, and there many functions are constant even in float64: `exp` is 1, 0 or
infinite on seven binades in ten.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opdiff.cases import Array
from opdiff.cases.memory import bits_of
from opdiff.cases.ranges import BINADE_PATTERNS
from opdiff.judge import Truth

# The two ends are the proof. The others guard against a record that is wrongly called monotonic.
_PLACES = np.linspace(0, BINADE_PATTERNS - 1, 1000).astype(np.uint32)


def constant_truth(truth_of: Callable[[Array], Truth], binade: int) -> Truth | None:
    """The truth of a monotonic op on a whole binade, as one element, or None if it varies.

    A monotonic function lies between its values at the ends, so it is constant where those are equal.
    """
    truth = truth_of((_PLACES + np.uint32(binade * BINADE_PATTERNS)).view(np.float32))
    value = np.asarray(truth.value)
    if np.any(truth.undefined) or not (is_constant(value) or np.isnan(value).all()):
        return None
    return replace(truth, value=value[:1], undefined=False)


def is_constant(array: Array) -> bool:
    """In every bit, so that -0 is not 0."""
    bits = bits_of(array)
    return bool(bits.min() == bits.max())
