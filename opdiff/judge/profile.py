"""How one side's error is spread over all float32 inputs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.cases.ranges import BINADE_PATTERNS

BIN_EDGES = tuple(2.0**power for power in range(-1, 25))
"""Bin n holds the errors up to `BIN_EDGES[n]` ULP that no earlier bin holds. One more bin holds the rest."""


@dataclass
class ErrorProfile:
    """Of the errors that have a size. Flushed, undefined and wrongly non-finite results are left out."""

    beyond: Array = field(default_factory=lambda: np.zeros(len(BIN_EDGES) + 1, np.int64))
    """The number of errors, followed by the number above each of `BIN_EDGES`."""
    binades: dict[int, tuple[float, int]] = field(default_factory=dict)
    """By the input's sign and exponent bits: the largest error, and the pattern that has it."""

    def note_worst(self, ulp: float, pattern: int) -> None:
        binade = pattern // BINADE_PATTERNS
        if ulp > self.binades.get(binade, (-1.0, 0))[0]:
            self.binades[binade] = ulp, pattern

    def count(self, errors: Array, measured: int, largest: float) -> None:
        """`measured` of the `errors` are real, and the others are zero."""
        self.beyond[0] += measured
        for at, edge in enumerate(BIN_EDGES, start=1):
            if largest <= edge:
                break
            self.beyond[at] += np.count_nonzero(errors > edge)

    def add(self, errors: Array, patterns: Array) -> None:
        """Errors that are NaN where they have no size, for inputs of one binade."""
        if measured := np.count_nonzero(~np.isnan(errors)):
            worst = int(np.nanargmax(errors))
            self.note_worst(float(errors[worst]), int(patterns[worst]))
            self.count(errors, int(measured), errors[worst])

    def as_cell(self) -> dict[str, Any]:
        return {
            "histogram": (-np.diff(self.beyond, append=0)).tolist(),
            "binades": [{"ulp": ulp, "input_bits": bits} for _, (ulp, bits) in sorted(self.binades.items())],
        }
