"""What a job asks of its cases: which differences count, and who is blamed for them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.judge.elements import CODE, PASS
from opdiff.judge.fault import Cause
from opdiff.settings import Tolerance


def is_torch(runner: str) -> bool:
    """By its label. Every other runner runs JAX's programs."""
    return runner.startswith("torch:")


class Codes(NamedTuple):
    """For each element, `PASS` or the code of a cause, by who is to blame."""

    subject: Array
    baseline: Array
    neither: Array


@dataclass(frozen=True)
class Question:
    """Is each side right? Every miss of the truth counts, and the side that misses is blamed."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    subject_is_own_baseline: bool = False
    """For `vmap` and chains, the baseline is the subject's own runner, row by row or step by step."""
    float_pairs: tuple[bool, ...] = ()
    """By side: whether its float64 is a pair of float32, as a TPU's is."""
    shows_tamest: bool = False
    """A fault's example is the worst element among its tamest inputs, and not among all."""
    in_torch: tuple[bool, ...] = (False, True)
    """By side: whether it is PyTorch, which is not held to a truth that is `disputed`."""
    judges: ClassVar[bool] = True
    compares_sides: ClassVar[bool] = False
    """The sides are held to each other too, so both are needed and no truth is."""

    def asked_of(self, sides: int) -> "Question":
        """What is left to ask when this many sides have outputs."""
        return self

    def between(self, *runners: str) -> "Question":
        """For sides with these labels."""
        pairs, in_torch = tuple(":tpu:" in one for one in runners), tuple(map(is_torch, runners))
        return replace(self, float_pairs=pairs, in_torch=in_torch)

    def among(self, sides: Iterable[int]) -> "Question":
        """For a judge that gets only these sides."""
        return replace(self, in_torch=tuple(any(self.in_torch[side : side + 1]) for side in sides))

    def of_each_side(self) -> "Question":
        """Whether each of the same sides is right."""
        return Question(self.tolerance, False, self.float_pairs, self.shows_tamest, self.in_torch)

    def counts_layout(self, apart: bool, wrong: bool) -> bool:
        """Whether shapes or dtypes are a fault if they differ from each other, or from the truth's."""
        return apart or wrong

    def counted(self, codes: Codes, mutual: Array | None, apart: Array, disputed: Array) -> Codes:
        """The misses that count. `mutual` has the subject's codes when judged against the baseline's output.

        `apart` marks where the sides have other bits, and `disputed` where PyTorch defines the op otherwise.
        """
        if not np.any(disputed):
            return codes
        *sides, neither = codes
        for side in np.flatnonzero(self.in_torch):
            if not all(self.in_torch):
                neither = np.where(disputed & apart & (sides[side] != PASS), sides[side], neither)
            sides[side] = np.where(disputed, PASS, sides[side])
        return Codes(sides[0], sides[1], neither)


@dataclass(frozen=True)
class WhatChanged(Question):
    """Within one framework. A miss that both sides share is no finding, and the truth only assigns blame."""

    in_torch: tuple[bool, ...] = (False, False)
    compares_sides = True

    def asked_of(self, sides: int) -> Question:
        return self if sides == 2 else self.of_each_side()

    def counts_layout(self, apart: bool, wrong: bool) -> bool:
        return apart

    def counted(self, codes: Codes, mutual: Array | None, apart: Array, disputed: Array) -> Codes:
        changed = (codes.subject == CODE[Cause.RANGE]) != (codes.baseline == CODE[Cause.RANGE])
        changed |= False if mutual is None else mutual != PASS
        subject, baseline = (np.where(changed, one, PASS) for one in (codes.subject, codes.baseline))
        return super().counted(Codes(subject, baseline, codes.neither), mutual, apart, disputed)


class RecordOnly(Question):
    """Nothing is asked: the outputs are stored for a later job to judge."""

    judges = False
