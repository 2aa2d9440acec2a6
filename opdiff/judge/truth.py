"""The right answer for one output, and how far from it a result may be."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any, Self

import numpy as np

from opdiff.cases import DTYPES, Array, DType
from opdiff.settings import Tolerance

COMPOSITE_ROUNDINGS = 8
_RESIDUAL_ROUNDINGS = 32
NARROW_TERMS = 16
"""A format under 32 bits may lose what any order of this many terms can. Longer sums need float32."""
_MOST_TERMS = 2**16
"""No sum may lose more than any order of this many terms can. Longer ones need blocks or pairs."""
_MOST_RESIDUAL = 2.0**-5
"""A solution that is a fifth short leaves more than this, unless its matrix is ill-conditioned."""
PAIR_STEP, PAIR_FLOOR = 2.0 ** (53 - 49), 2.0**-126
"""Of a pair of float32: its step in ULP of float64, and the least value that it does not flush."""


class Rule(StrEnum):
    """An op's tolerance follows from its rule and from nothing else."""

    EXACT = "exact"
    ROUNDED = "rounded"
    ELEMENTWISE = "elementwise"
    SUM = "sum"
    PRODUCT = "product"
    COMPOSITE = "composite"
    RESIDUAL = "residual"

    @property
    def accumulates(self) -> bool:
        """Whether the result comes from many roundings in an order that is left open."""
        return self not in (Rule.EXACT, Rule.ROUNDED, Rule.ELEMENTWISE)


@dataclass(frozen=True)
class Truth:
    """Fields that may be arrays broadcast against `value`."""

    value: Any
    scale: Any = None
    """What rounding errors are proportional to. SUM: the sum of the terms' `magnitudes`. COMPOSITE:
    |y| + sum |x dy/dx|. RESIDUAL: the norm that the residual is relative to."""
    terms: Any = 1
    """How many terms or factors make each element. RESIDUAL: the order of the matrix."""
    undefined: Any = False
    """No answer is right here, so runners that differ blame no one."""
    disputed: Any = False
    """JAX is held to `value` here, but PyTorch defines the op otherwise and is not blamed."""
    may_overflow: Any = False
    """Some order of evaluation overflows here. SUM also derives this from `scale`."""
    signed_zero: Any = True
    """Whether the sign of a zero is specified. It never is under a rule that accumulates."""
    offset: Any = 0.0
    """The truth minus `value`, in ULP, for results that are as wide as `value`."""
    dtype: str | None = None
    """The result's dtype. By default it is the case's, its real or complex kin, bool, or int32."""
    any_dtype: bool = False
    """No specification fixes the dtype: each side is judged in the one that it chose."""
    rule: Rule | None = None
    """This output's rule, if it is not the op's."""
    operand_bits: int | None = None
    """SUM: the significand bits that the op promises to keep of each operand, if not all."""
    bounds: tuple[float, float] | None = None
    """The interval that a real result must never leave."""
    label: str = ""
    """What a finding calls this output, if not by its number."""
    norm_scale: Any = None
    """In 16 bits, a draw's errors together are held to its norm. By default it follows from `scale`."""
    term_norm: Any = None
    """SUM: the 2-norm of the terms. By default they are taken to be of one size."""
    pair_slack: Any = None
    """Only for a TPU's float64: how far the truth moves with the last bit of the operands."""

    def flat(self) -> Self:
        """With `value`, and each field that is an array, as vectors of one length."""
        shape = np.shape(self.value)
        arrays = {name: np.broadcast_to(array, shape).reshape(-1) for name, array in self._arrays().items()}
        changes: dict[str, Any] = {**arrays, "value": np.asarray(self.value).reshape(-1)}
        return replace(self, **changes)

    def take(self, index: Array) -> Self:
        return replace(self, **{name: array[index] for name, array in self._arrays().items()})

    def part(self, pick: Any) -> Self:
        """The truth of the real or the imaginary part."""
        return replace(self, value=pick(self.value), offset=pick(self.offset))

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PER_ELEMENT if np.ndim(getattr(self, name))}


_PER_ELEMENT = [field.name for field in fields(Truth) if field.type is Any]


def as_outputs(answer: Any) -> list[Any]:
    """What a function of one or several outputs returned, as a list."""
    return list(answer) if isinstance(answer, tuple | list) else [answer]


def as_truths(answer: Any) -> list[Truth]:
    """What a truth function returned, as one `Truth` for each output."""
    return [one if isinstance(one, Truth) else Truth(one) for one in as_outputs(answer)]


def magnitudes(values: Array) -> Array:
    """What each value adds to a `scale`. An infinity or NaN decides the result, so it adds nothing."""
    sizes, finite = np.abs(values), np.isfinite(values)
    return np.asarray(sizes) if finite.all() and sizes.dtype.kind == "f" else np.where(finite, sizes, 0)


def stack(draws: list[Truth]) -> Truth:
    """The truths of a case's draws as one, with a leading axis of draws."""
    shape = np.shape(draws[0].value)
    stacked: dict[str, Any] = {}
    for name in _PER_ELEMENT:
        per_draw = [getattr(draw, name) for draw in draws]
        if name == "value" or any(np.ndim(item) or item != per_draw[0] for item in per_draw):
            stacked[name] = np.stack([np.broadcast_to(item, shape) for item in per_draw])
    return replace(draws[0], **stacked)


def measured_at(truth: Truth, dtype: DType) -> Array:
    """The size whose spacing is one ULP of error: the truth's own, unless that has cancelled to nothing."""
    size = np.abs(truth.value) if dtype.is_complex else truth.value
    if truth.rule is Rule.RESIDUAL:
        return np.asarray(np.fmax(np.abs(size), truth.scale))
    if truth.rule in (Rule.SUM, Rule.COMPOSITE):
        # At the spacing of 0, a float64 error and its bound would both be infinite.
        floor = dtype.roundoff * _finite_scale(truth)
        return np.where(np.abs(size) < floor, floor, size)
    return np.asarray(size)


def allowed_ulp(truth: Truth, dtype: DType, spacing: Array, tolerance: Tolerance) -> Any:
    """The error that the truth's rule allows, in units of `spacing`."""
    assert truth.rule is not None
    if truth.pair_slack is not None:
        usual = allowed_ulp(replace(truth, pair_slack=None), dtype, spacing, tolerance)
        return PAIR_STEP * usual + (truth.pair_slack + 2 * truth.terms * PAIR_FLOOR) / spacing
    if not truth.rule.accumulates:
        return {Rule.EXACT: 0.0, Rule.ROUNDED: 0.5}.get(truth.rule, tolerance.for_bits(dtype.real.bits))
    # In ULP from the start, since multiples of a large float64 overflow.
    size, scale = magnitudes(truth.value) / spacing, _finite_scale(truth) / spacing
    bound = _any_order(truth, accumulator_of(dtype), _MOST_TERMS, scale, size, spacing)
    if is_narrow := dtype != accumulator_of(dtype):
        few = scale_of_few_terms(truth) / spacing
        bound = bound + _any_order(truth, dtype, NARROW_TERMS, few, size, spacing)
    if truth.rule is Rule.RESIDUAL:
        bound = np.minimum(bound, _MOST_RESIDUAL * scale)
    if truth.rule is Rule.SUM and truth.operand_bits is not None and truth.operand_bits < dtype.precision:
        bound = bound + 4 * 2.0**-truth.operand_bits * scale
    # The result is rounded at its own size, which in a long narrow sum may be far below `spacing`'s.
    last = dtype.spacing(np.abs(truth.value)) / spacing if is_narrow else 1
    return np.asarray(bound + last / 2, np.float64)


def accumulator_of(dtype: DType) -> DType:
    """The format in which a kernel is expected to add up many values of `dtype`."""
    return DTYPES["float32"] if dtype.real.bits < 32 else dtype


def partial_sums(truth: Truth) -> Any:
    """The size of a sum's partial sums where its terms have mixed signs, which is the terms' norm."""
    scale = _finite_scale(truth)
    return (
        scale / np.sqrt(np.maximum(truth.terms, 1))
        if truth.term_norm is None
        else np.fmin(truth.term_norm, scale)
    )


def scale_of_few_terms(truth: Truth) -> Any:
    """For a sum, the scale of at most `NARROW_TERMS` terms with the norm of all."""
    scale = _finite_scale(truth)
    return np.fmin(scale, np.sqrt(NARROW_TERMS) * partial_sums(truth)) if truth.rule is Rule.SUM else scale


def _any_order(truth: Truth, dtype: DType, most_terms: int, scale: Any, size: Array, spacing: Array) -> Any:
    """What computing in `dtype` may lose in any order. It, `scale` and `size` are in units of `spacing`."""
    terms = np.minimum(truth.terms, most_terms)
    match truth.rule:
        case Rule.SUM:
            # Errors grow as sqrt(n) where the terms cancel, and up to n where they have one sign.
            roundings = (np.sqrt(terms) + 2) * scale + terms / 2 * size
        case Rule.PRODUCT:
            roundings = terms * size
        case Rule.COMPOSITE:
            # The sums inside it may run in any order too.
            additions = np.maximum(terms, 1) - 1
            roundings = (COMPOSITE_ROUNDINGS + np.sqrt(additions)) * scale + additions / 2 * size
        case _:
            roundings = _RESIDUAL_ROUNDINGS * terms * scale
    # A complex product rounds each part several times.
    factor = 3 if dtype.is_complex and truth.rule is not Rule.RESIDUAL else 1
    return roundings * dtype.roundoff * factor + terms * (dtype.smallest / spacing)


def _finite_scale(truth: Truth) -> Any:
    return np.minimum(truth.scale, np.finfo(np.float64).max)
