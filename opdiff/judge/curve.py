"""A few points that stand for all of a case's errors in a chart."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

from opdiff.cases import Array, widen
from opdiff.judge.profile import BIN_EDGES

_SAMPLE, _POINTS = 4096, 24


def error_curve(errors: Array, inputs: Array) -> dict[str, Any] | None:
    """From an even sample and the worst element: a histogram, and the worst in each range of sizes."""
    index = np.arange(0, len(errors), len(errors) // _SAMPLE + 1 | 1)
    if len(index) < len(errors):
        index = np.append(index, np.where(errors > 0, errors, 0).argmax())
    index = index[~np.isnan(errors[index])]
    if not index.size:
        return None
    with np.errstate(invalid="ignore"):  # A complex infinity, which is left out below.
        ulp, sizes = np.minimum(errors[index], 1e38), np.abs(widen(inputs.reshape(-1)[index]) * 1.0)
    histogram = np.trim_zeros(np.bincount(np.searchsorted(BIN_EDGES, ulp)), "b")
    shown = np.isfinite(sizes) & (sizes > 0)
    return {"histogram": histogram.tolist(), **_peaks(ulp[shown], sizes[shown])}


def joined_curve(curves: Iterable[dict[str, Any] | None]) -> dict[str, Any] | None:
    """The curve of a case from the curves of its parts."""
    if not (parts := list(filter(None, curves))):
        return None
    histogram = list(map(sum, zip_longest(*(part["histogram"] for part in parts), fillvalue=0)))
    ulp, sizes = (np.concatenate([part[name] for part in parts]) for name in ("ulp", "inputs"))
    return {"histogram": histogram, **_peaks(ulp, sizes)}


def _peaks(ulp: Array, sizes: Array) -> dict[str, Any]:
    logs = np.log2(sizes)
    ranges = ((logs - logs.min(initial=np.inf)) / (np.ptp(logs) + 1e-9 if logs.size else 1) * _POINTS).astype(
        int
    )
    largest = np.zeros(_POINTS + 1)
    np.maximum.at(largest, ranges, ulp)
    peaks = np.flatnonzero(ulp == largest[ranges])
    peaks = peaks[np.unique(ranges[peaks], return_index=True)[1]]
    return {"inputs": sizes[peaks].tolist(), "ulp": ulp[peaks].tolist()}
