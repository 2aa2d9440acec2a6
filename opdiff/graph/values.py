"""Whether two arrays in float64 hold the same numbers, and finding those that may."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from opdiff.cases import Array, in_pieces, widen
from opdiff.graph.op import is_float

TOLERANCE = 1e-10
"""Far above the rounding of float64, and far below that of float32."""
MASKED = -9000.0
"""Values below this are taken for a mask's, which must not set the scale of the others."""
_SAMPLE = 128


def numbers(array: Array) -> Array:
    return array if array.dtype in (np.float64, np.complex128) else np.asarray(widen(array) * 1.0)


def sample(array: Array) -> Array:
    """A few elements, at the same places in all arrays of one size, and spread over rows and columns."""
    places = (
        np.arange(min(array.size, _SAMPLE)) * (2654435761 if array.size > _SAMPLE else 1) % max(array.size, 1)
    )
    return numbers(array.flat[places])


def scale_of(array: Array) -> float:
    """The root mean square of its ordinary elements."""
    norm, count = 0.0, 0
    for (piece,) in in_pieces(array):
        sizes = np.abs(wide := numbers(piece))
        sizes = sizes[(wide.real > MASKED) & (sizes < 1e150)]
        norm, count = math.hypot(norm, np.linalg.norm(sizes)), count + sizes.size
    return norm / math.sqrt(count or 1)


def agree(ours: Array, theirs: Array, slack: float = 0.0, tolerance: float = TOLERANCE) -> bool:
    """Whether two arrays of one shape agree in each element. `slack` is a further absolute error to allow."""
    floor = None
    for left, right in in_pieces(ours, theirs):
        if left.dtype == right.dtype and np.array_equal(left, right):
            continue
        floor = tolerance * scale_of(theirs) + slack if floor is None else floor
        if not _close(numbers(left), numbers(right), tolerance, floor):
            return False
    return True


def are_shuffled(ours: Array, theirs: Array) -> bool:
    """Whether they hold the same numbers in another order."""
    left, right = (np.sort(numbers(one), None) for one in (ours, theirs))
    return is_distinctive(ours) and agree(left, right) and not agree(ours, theirs, tolerance=1e-6)


def may_agree(ours: Array, theirs: Array, slack: float = 0.0) -> bool:
    """A quick look at arrays of one size, in their flat order. It passes all that `agree` does."""
    left, right = sample(ours), sample(theirs)
    return _close(left, right, 1e-6, 1e-6 * scale_of(right) + slack) or not scale_of(right)


def _close(left: Array, right: Array, tolerance: float, floor: float) -> bool:
    return bool(np.isclose(left, right, tolerance, floor, equal_nan=True).all())


def similarity(ours: Array, theirs: Array) -> float:
    """The size of the correlation of two arrays of one size, in their flat order."""
    left, right = sample(ours), sample(theirs)
    ordinary = (left.real > MASKED) & (right.real > MASKED) & np.isfinite(left + right)
    left, right = left[ordinary], right[ordinary]
    sizes = np.linalg.norm(left) * np.linalg.norm(right)
    return float(abs(np.vdot(left, right)) / sizes) if 0 < sizes < np.inf else 0.0


def is_distinctive(array: Array) -> bool:
    """Whether a match would prove something. Integers, zeros, masks and the like match by chance."""
    if not (is_float(array) and array.size):
        return False
    if array.size <= 2:
        return bool((np.isfinite(wide := numbers(array)) & (wide != np.round(wide.real))).any())
    for values in (sample(array), None):
        values = numbers(array) if values is None else values
        if len(np.unique(values[np.isfinite(values)])) > 2:
            return True
    return False


def fingerprint(array: Array) -> float:
    """A number that is the same for any arrangement of the same numbers."""
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    return sum(
        float(np.fmin(np.abs(numbers(piece)), -MASKED).sum()) for (piece,) in in_pieces(in_memory_order)
    )


class Index:
    """Finds arrays by their size and fingerprint. It reads those of a size once that is asked for."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._by_size = defaultdict(list)
        self._sorted: dict[int, tuple[Array, Array]] = {}
        for at, array in enumerate(arrays):
            self._by_size[array.size].append(at)

    def find(self, array: Array, slack: float = 0.0) -> list[int]:
        """The places of the arrays that may hold the same numbers, in order."""
        if not (places := self._by_size.get(array.size)):
            return []
        if array.size not in self._sorted:
            prints = np.array([fingerprint(self._arrays[at]) for at in places])
            self._sorted[array.size] = np.sort(prints), np.array(places)[np.argsort(prints)]
        prints, in_order = self._sorted[array.size]
        wanted = fingerprint(array)
        margin = 4 * TOLERANCE * wanted + slack * array.size
        low, high = (
            np.searchsorted(prints, wanted - margin),
            np.searchsorted(prints, wanted + margin, "right"),
        )
        return sorted(in_order[low:high].tolist())
