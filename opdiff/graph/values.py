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
_SAME = 1e-12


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


def corners(array: Array) -> float:
    """A number that is the same for any order of an array's axes, and takes no time."""
    ends = numbers(np.array([array.flat[0], array.flat[-1]]))
    return float(np.fmin(np.abs(ends), -MASKED).sum())


class Index:
    """Finds arrays by their size and fingerprint. It reads those of a size once that is asked for."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._by_size = defaultdict(list)
        self._sorted: dict[int, tuple[Array, Array]] = {}
        self._keys: dict[int, float] = {}
        """By the id of each of its own arrays that it has read. Two traces share many."""
        for at, array in enumerate(arrays):
            self._by_size[array.size].append(at)

    def find(self, array: Array, slack: float = 0.0) -> list[int]:
        """The places of the arrays that may hold the same numbers, in order."""
        if not (places := self._by_size.get(array.size)):
            return []
        if array.size not in self._sorted:
            self._keys |= {id(self._arrays[at]): self._key(self._arrays[at]) for at in places}
            keys = np.array([self._keys[id(self._arrays[at])] for at in places])
            self._sorted[array.size] = np.sort(keys), np.array(places)[np.argsort(keys)]
        keys, in_order = self._sorted[array.size]
        wanted = self._keys[id(array)] if id(array) in self._keys else self._key(array)
        margin = self._margin(array, wanted, slack)
        low, high = np.searchsorted(keys, wanted - margin), np.searchsorted(keys, wanted + margin, "right")
        return sorted(in_order[low:high].tolist())

    def _key(self, array: Array) -> float:
        return fingerprint(array)

    def _margin(self, array: Array, key: float, slack: float) -> float:
        return 4 * TOLERANCE * key + slack * array.size


class CornerIndex(Index):
    """It only finds arrays in another order of axes or another shape, but reads next to nothing of them."""

    def _key(self, array: Array) -> float:
        return corners(array)

    def _margin(self, array: Array, key: float, slack: float) -> float:
        return 1e-6 * (key + scale_of(sample(array))) + 2 * slack


def is_same(ours: Array, theirs: Array) -> bool:
    """Whether two float64 arrays of one shape differ only as two ways to compute one thing do.

    A tiny element must be near too, since a logarithm may follow.
    """
    floor = _SAME * scale_of(sample(theirs))
    for left, right in in_pieces(ours, theirs):
        if not np.array_equal(left, right):
            gaps = np.abs(left - right)
            if not (
                (gaps <= np.minimum(floor + _SAME * np.abs(right), 1e-6 * np.abs(right))) | (left == right)
            ).all():
                return False
    return True
