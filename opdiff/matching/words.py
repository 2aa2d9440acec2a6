"""What a failed check says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases.dtypes import Array
from opdiff.matching.bound import Comparison
from opdiff.matching.inputs import Trial


@dataclass(frozen=True)
class Element:
    """One place in an array, with the function's value and the true one."""

    index: tuple[int, ...]
    actual: complex
    truth: complex

    @classmethod
    def of(cls, actual: Array, place: int, truth: complex) -> "Element":
        return cls(tuple(map(int, np.unravel_index(place, actual.shape))), actual.flat[place], truth)


def mismatch(what: str, trial: Trial, names: Sequence[str], comparison: Comparison, worst: Element) -> str:
    place = f" {list(worst.index)}" if worst.index else ""
    lines = [
        f"{what} does not match the reference on {trial.family}",
        f"worst element{place}: {worst.actual:.8g}, should be {worst.truth:.8g}",
    ]
    if math.isfinite(comparison.by_element):
        share = comparison.relative_error
        lines.append(
            f"error: {f'{100 * share:.3g}% by norm, ' if math.isfinite(share) else ''}"
            f"{comparison.by_norm:.3g} times the bound by norm and {comparison.by_element:.3g} times "
            "the bound by element"
        )
    lines += [_input(name, values) for name, values in zip(names, trial.values, strict=True)]
    return "\n  ".join(lines)


def _input(name: str, values: Array) -> str:
    return f"{name}: shape {values.shape}, from {values.min():.6g} to {values.max():.6g}"
