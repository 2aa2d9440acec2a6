"""The true derivatives of a pointwise op, as differences of its values on MPFR.

No formula for a derivative is used, because frameworks often share one wrong formula.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gmpy2
import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.oracle import to_mpfr
from opdiff.ops.record import Function
from opdiff.ops.transforms.calculus import Derivative

# The step is this many bits below the argument, and both one-sided differences must share nearly as many.
_STEP_BITS, _AGREED_BITS = 88, 66
_MOST_BITS = 1 << 13


def slope(function: Callable[[Any], Any], x: Any, direction: complex, order: int, dtype: DType) -> Any:
    """None where the derivatives from the two sides differ or are not finite."""
    exponent = gmpy2.get_exp(abs(x)) if x != 0 else 0
    negligible = round(math.log2(dtype.smallest)) - 12
    fine = min(exponent, 0) - _STEP_BITS
    for step, settles_zero in ((fine, False), (min(fine, negligible - _STEP_BITS), True)):
        precision = 2 * _AGREED_BITS + order * (max(exponent, 0) - step)
        if settles_zero:
            # Enough bits that rounding the values cannot move their difference by a visible amount.
            precision += max(gmpy2.get_exp(abs(function(x))), 0) - negligible
        with gmpy2.context(precision=min(precision, _MOST_BITS)):
            # Of two lengths, since the sides of a symmetric jump would agree at one.
            h = gmpy2.exp2(step)
            steps = [*range(-2 * order, 0, 2), *range(order + 1)]
            values = [function(x + k * h * direction if k else x) for k in steps]
            if values[order] is None or not gmpy2.is_finite(values[order]):
                return None
            if any(value is None or not gmpy2.is_finite(value) for value in values):
                continue
            left, right = (
                _difference(values[: order + 1]) / (2 * h) ** order,
                _difference(values[order:]) / h**order,
            )
            noise = abs(values[order]) * gmpy2.exp2(8 - min(precision, _MOST_BITS)) / h**order
            slack = abs(left) * gmpy2.exp2(-_AGREED_BITS) + (gmpy2.exp2(negligible) if settles_zero else 0)
            if abs(left - right) + noise < slack:
                return (left + right) / 2
    return None


def _difference(values: Sequence[Any]) -> Any:
    order = len(values) - 1
    return sum((-1) ** (order - at) * math.comb(order, at) * value for at, value in enumerate(values))


@dataclass
class Slopes:
    """The truth of one case. It remembers its points, since the judge asks again for those that fail."""

    exact: Function
    derivative: Derivative
    moving: Sequence[int]
    dtype: DType
    composite: bool
    _known: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *operands: Array) -> list[Truth]:
        points = list(zip(*(np.ravel(operand).tolist() for operand in operands), strict=True))
        return [self._truth(points, at, operands[at]) for at in self.moving]

    def _truth(self, points: Sequence[tuple[Any, ...]], at: int, x: Array) -> Truth:
        def on_all(order: int) -> tuple[Array, Array]:
            slopes = [self._remembered(point, at, order) for point in points]
            nearest = [complex(one or 0) for one in slopes]
            value = np.array(nearest if self.dtype.is_complex else np.real(nearest)).reshape(x.shape)
            return value, np.array([one is None for one in slopes], bool).reshape(x.shape)

        value, undefined = on_all(self.derivative.order)
        truth = partial(Truth, undefined=undefined, signed_zero=False, any_dtype=self.dtype.is_complex)
        label = f"along operand {at}" if len(self.moving) > 1 else ""
        if not self.composite:
            return truth(value, rule=Rule.ELEMENTWISE, label=label)
        scale = magnitudes(value) + magnitudes(x * on_all(self.derivative.order + 1)[0])
        return truth(value, scale=scale, rule=Rule.COMPOSITE, label=label)

    def _remembered(self, point: tuple[Any, ...], at: int, order: int) -> Any:
        # As text, because -0.0 equals 0.0.
        key = repr((point, at, order))
        if key not in self._known:
            self._known[key] = self._at(point, at, order) if np.isfinite(point).all() else None
        return self._known[key]

    def _at(self, point: tuple[Any, ...], at: int, order: int) -> Any:
        scalars = list(map(to_mpfr, point))

        def function(x: Any) -> Any:
            answer = self.exact(*scalars[:at], x, *scalars[at + 1 :])
            return answer if answer is None or isinstance(answer, gmpy2.mpc) else gmpy2.mpfr(answer)

        along_real = slope(function, scalars[at], 1, order, self.dtype)
        if not (self.dtype.is_complex and self.derivative.reverse) or along_real is None:
            return along_real
        along_imag = slope(function, scalars[at], 1j, order, self.dtype)
        return None if along_imag is None else gmpy2.mpc(along_real.real, -along_imag.real)
