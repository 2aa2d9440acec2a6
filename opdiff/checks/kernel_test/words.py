"""What a failed check says."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases.dtypes import Array, DType
from opdiff.checks.kernel_test.bound import Bias, Comparison
from opdiff.checks.kernel_test.inputs import Trial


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


def leaning(what: str, bias: Bias) -> str:
    way = "large" if bias.shared > 0 else "small"
    return (
        f"{what} does not match the reference: on most inputs it is too {way} by a factor\n"
        f"  error: {100 * abs(bias.shared):.3g}% in the median, "
        f"{abs(bias.shared) / bias.allowed:.3g} times the bound"
    )


def coarser(names: Iterable[str], returned: Sequence[DType], asked: Sequence[DType], framework: str) -> str:
    """A further line for each result that has fewer digits than its arguments and its reference."""
    return "".join(
        f"\n  {name} is {ours.name}, and is held to {theirs.name}. "
        f"If that is meant, write the reference in {framework} and let it cast too."
        for name, ours, theirs in zip(names, returned, asked, strict=True)
        if ours.is_inexact and theirs.is_inexact and ours.roundoff > theirs.roundoff
    )


def _input(name: str, values: Array) -> str:
    return f"{name}: shape {values.shape}, from {values.min():.6g} to {values.max():.6g}"
