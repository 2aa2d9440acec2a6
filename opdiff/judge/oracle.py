"""Sources of truth for the elements of one output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import gmpy2
import numpy as np

from opdiff.cases import Array, Dims, DType
from opdiff.cases.dtypes import join_parts, map_parts
from opdiff.judge import reach
from opdiff.judge.fault import Cause, Summary, scalar
from opdiff.judge.truth import Truth

MPFR_BITS = 192
_FAR = 2.0**60
Operands = Sequence[Array]


class Oracle(ABC):
    """`operands` are widened; `dtypes` are the formats that they came in."""

    can_reevaluate = False
    """Whether it has `with_operands`."""

    def __init__(self, operands: Operands, dtypes: Sequence[DType]) -> None:
        self.operands, self.dtypes = operands, dtypes

    @abstractmethod
    def misread(self, index: Array) -> Iterator[tuple[Cause, Truth]]:
        """What the truth would be for a kernel that read its operands wrongly in a well-known way."""

    @abstractmethod
    def locate(self, element: int) -> dict[str, Any]:
        """The fields of a `Fault` that say which input gives an element, and where that element is."""

    @abstractmethod
    def among_operands(self, index: Array, sizes: Array) -> Array:
        """Whether each magnitude equals that of an operand of its element, or of a complex part of one."""

    @abstractmethod
    def plainness(self, index: Array) -> Array:
        """Lower for elements that make better examples."""

    @abstractmethod
    def reach(self, index: Array) -> Array:
        """The rank of the `Reach` of each element's inputs."""

    def with_operands(self, change: Callable[[Array], Array], which: int | None = None) -> Array:
        """The flat truth with a change to the real and imaginary parts of one operand, or of all."""
        raise NotImplementedError

    def _flushed(self, operands: Operands) -> Iterator[list[Array]]:
        """The operands with subnormals flushed, in all of those that have any and then in fewer."""
        flushed = {
            at: dtype.flush(operand)
            for at, (operand, dtype) in enumerate(zip(operands, self.dtypes, strict=True))
            if dtype.is_inexact
        }
        changed = [at for at in flushed if not np.array_equal(flushed[at], operands[at], equal_nan=True)]
        sizes = range(len(changed), 0, -1) if len(changed) <= 3 else [len(changed)]
        for subset in (subset for size in sizes for subset in combinations(changed, size)):
            yield [flushed[at] if at in subset else operand for at, operand in enumerate(operands)]


class PointwiseOracle(Oracle):
    """For ops whose every element depends on one element of each operand. Operands are flat."""

    def __init__(
        self, operands: Operands, dtypes: Sequence[DType], evaluate: Callable[[Operands], Truth]
    ) -> None:
        super().__init__(operands, dtypes)
        self.evaluate = evaluate

    def truth(self, index: Array) -> Truth:
        """The flat truth at these elements."""
        return self.evaluate([operand[index] for operand in self.operands])

    def misread(self, index: Array) -> Iterator[tuple[Cause, Truth]]:
        operands = [operand[index] for operand in self.operands]
        readings = list(self._flushed(operands))
        for flushed in readings:
            yield Cause.SUBNORMAL, self.evaluate(flushed)
        if any(np.iscomplexobj(operand) for operand in operands):
            # A flushed part lies on the cut, and meets the same fault as a zero does.
            for reading in (operands, *readings[:1]):
                yield Cause.ZERO_SIGN, self.evaluate([_across_the_cut(operand) for operand in reading])

    def among_operands(self, index: Array, sizes: Array) -> Array:
        return np.any(
            [sizes == one for one in _part_sizes(operand[index] for operand in self.operands)], axis=0
        )

    def locate(self, element: int) -> dict[str, Any]:
        return {"inputs": tuple(scalar(operand[element]) for operand in self.operands)}

    def plainness(self, index: Array) -> Array:
        parts = [part(operand[index] * 1.0) for operand in self.operands for part in (np.real, np.imag)]
        binades = [np.where(np.isfinite(part), np.abs(np.frexp(part)[1]), 100) for part in parts]
        return np.asarray(np.sum(binades, axis=0))

    def reach(self, index: Array) -> Array:
        ranks = [
            reach.of_elements(one[index], dtype)
            for one, dtype in zip(self.operands, self.dtypes, strict=True)
        ]
        return np.asarray(np.max(ranks, axis=0))

    def on_mpfr(self, exact: Callable[..., Any], dtype: DType) -> "PointwiseOracle":
        """The same oracle with its values from `exact`, a function of MPFR or MPC scalars."""
        return PointwiseOracle(
            self.operands, self.dtypes, partial(_evaluate_exactly, self.evaluate, exact, dtype)
        )


class WholeOracle(Oracle):
    """For all other ops. Operands keep their shapes, behind the axis of draws."""

    def __init__(
        self,
        operands: Operands,
        dtypes: Sequence[DType],
        shape: Dims,
        evaluate: Callable[[Operands], Truth] | None,
    ) -> None:
        super().__init__(operands, dtypes)
        self.shape, self._evaluate, self.can_reevaluate = shape, evaluate, evaluate is not None
        self._misread: list[Truth] | None = None

    def misread(self, index: Array) -> Iterator[tuple[Cause, Truth]]:
        if self._evaluate is None:
            return
        if self._misread is None:
            self._misread = [self._evaluate(flushed).flat() for flushed in self._flushed(self.operands)]
        for truth in self._misread:
            yield Cause.SUBNORMAL, truth.take(index)

    def among_operands(self, index: Array, sizes: Array) -> Array:
        return np.any([np.isin(sizes, one) for one in _part_sizes(self.operands)], axis=0)

    def plainness(self, index: Array) -> Array:
        """The count of NaNs and infinities in each element's draw."""
        counts = np.zeros(self.shape[0], int)
        for operand in self.operands:
            counts += np.count_nonzero(~np.isfinite(operand).reshape(len(counts), -1), axis=1)
        return np.asarray(counts[np.unravel_index(index, self.shape)[0]])

    def reach(self, index: Array) -> Array:
        ranks = reach.of_draws(self.operands, self.dtypes, self.shape[0])
        return np.asarray(ranks[np.unravel_index(index, self.shape)[0]])

    def with_operands(self, change: Callable[[Array], Array], which: int | None = None) -> Array:
        assert self._evaluate is not None
        changed = [
            map_parts(change, operand) if dtype.is_inexact and which in (None, at) else operand
            for at, (operand, dtype) in enumerate(zip(self.operands, self.dtypes, strict=True))
        ]
        return np.asarray(self._evaluate(changed).flat().value)

    def locate(self, element: int) -> dict[str, Any]:
        draw, *index = map(int, np.unravel_index(element, self.shape))
        operands = tuple(Summary.of(operand[draw]) for operand in self.operands)
        return {"operands": operands, "draw": draw, "index": tuple(index)}


def _part_sizes(operands: Iterable[Array]) -> list[Array]:
    return [np.abs(part) for operand in operands for part in (operand.real, operand.imag)]


def _across_the_cut(operand: Array) -> Array:
    if not np.iscomplexobj(operand):
        return operand
    return join_parts(*(np.where(part == 0, -part, part) for part in (operand.real, operand.imag)))


def to_mpfr(value: Any) -> Any:
    if isinstance(value, complex):
        return gmpy2.mpc(gmpy2.mpfr(value.real), gmpy2.mpfr(value.imag))
    return gmpy2.mpfr(int(value) if isinstance(value, bool) else value)


def _nearest_double(part: Any) -> float:
    """A finite truth stays finite, so that its distance from the overflow threshold is not lost."""
    largest = np.finfo(np.float64).max
    return float(min(max(part, -largest), largest) if gmpy2.is_finite(part) else part)


def _evaluate_exactly(
    evaluate: Callable[[Operands], Truth], exact: Callable[..., Any], dtype: DType, operands: Operands
) -> Truth:
    """Where `exact` has no answer (it returns None), the element is not judged."""
    truth = evaluate(operands)
    count = len(truth.value)
    value, rest = np.zeros((2, count)), [[gmpy2.mpfr(0)] * count for _ in range(2)]
    undefined = np.broadcast_to(truth.undefined, count).copy()
    with gmpy2.context(precision=MPFR_BITS):
        for at, scalars in enumerate(zip(*(operand.tolist() for operand in operands), strict=True)):
            answer = None if undefined[at] else exact(*map(to_mpfr, scalars))
            if answer is None:
                undefined[at] = True
                continue
            parts = (answer.real, answer.imag) if isinstance(answer, gmpy2.mpc) else (gmpy2.mpfr(answer),)
            for which, part in enumerate(parts):
                value[which, at] = _nearest_double(part)
                if gmpy2.is_finite(part):
                    rest[which][at] = part - value[which, at]
        spacing = dtype.spacing(np.hypot(value[0], value[1])).tolist()
        offset = np.array(
            [[float(gap / step) for gap, step in zip(row, spacing, strict=True)] for row in rest]
        )
    # A truth past the largest float64 is that value plus an offset, which must stay finite.
    offset = np.clip(offset, -_FAR, _FAR)
    if dtype.is_complex:
        return replace(truth, value=join_parts(*value), offset=join_parts(*offset), undefined=undefined)
    return replace(truth, value=value[0], offset=offset[0], undefined=undefined)
