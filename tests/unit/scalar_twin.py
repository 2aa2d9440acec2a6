"""A slow and obvious judge of one number at a time, in fractions. It guards the array code."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Format:
    """Written out from each format's definition, so that nothing here depends on ml_dtypes."""

    precision: int
    least_exponent: int
    largest: float
    overflow: float = math.inf
    negative_zero: bool = True
    zero: bool = True


FORMATS = {
    "float64": Format(53, -1022, (2 - 2.0**-52) * 2.0**1023),
    "float32": Format(24, -126, (2 - 2.0**-23) * 2.0**127),
    "float16": Format(11, -14, 65504),
    "bfloat16": Format(8, -126, (2 - 2.0**-7) * 2.0**127),
    "float8_e4m3fn": Format(4, -6, 448, math.nan),
    "float8_e5m2": Format(3, -14, 57344),
    "float8_e3m4": Format(5, -2, 15.5),
    "float8_e4m3": Format(4, -6, 240),
    "float8_e4m3fnuz": Format(4, -7, 240, math.nan, negative_zero=False),
    "float8_e4m3b11fnuz": Format(4, -10, 30, math.nan, negative_zero=False),
    "float8_e5m2fnuz": Format(3, -15, 57344, math.nan, negative_zero=False),
    "float8_e8m0fnu": Format(1, -127, 2.0**127, math.nan, negative_zero=False, zero=False),
    "float4_e2m1fn": Format(2, 0, 6, 6),
}


def exponent(size):
    guess = size.numerator.bit_length() - size.denominator.bit_length()
    return guess if Fraction(2) ** guess <= size else guess - 1


def spacing(value, form):
    size = min(abs(Fraction(value)), Fraction(form.largest))
    binade = max(exponent(size), form.least_exponent) if size else form.least_exponent
    return Fraction(2) ** (binade - form.precision + 1)


def nearest(value, form):
    """A float or fraction, rounded to the format with ties to even."""
    if value != value or (not form.zero and value <= 0):
        return math.nan
    sign = math.copysign(1, value) if isinstance(value, float) else (-1 if value < 0 else 1)
    if abs(value) == math.inf:
        return sign * form.overflow
    step = spacing(value, form)
    size = round(abs(Fraction(value)) / step) * step
    if size > form.largest:
        return sign * form.overflow
    if size == 0 and not form.negative_zero:
        return 0.0 if form.zero else 2.0**form.least_exponent
    return math.copysign(float(size), sign)


def ulp_error(result, truth, form):
    return abs(Fraction(result) - Fraction(truth)) / spacing(truth, form)


def cause(result, truth, form, tolerance):
    """Why an elementwise result fails, or None. Flushing is not considered."""
    expected = nearest(truth, form)
    if result == expected:
        flipped = result == 0 and math.copysign(1, result) != math.copysign(1, expected)
        return "zero_sign" if flipped else None
    if math.isnan(result) and math.isnan(expected):
        return None
    if math.isfinite(truth):
        if math.isfinite(result) and ulp_error(result, truth, form) <= tolerance:
            return None
        # An overflow stands for the value that would follow the largest one.
        overflowed = math.copysign(1, truth) * form.overflow
        following = Fraction(form.largest) + spacing(form.largest, form)
        in_reach = abs(Fraction(truth)) + Fraction(tolerance) * spacing(truth, form) > following
        if in_reach and (result == overflowed or (math.isnan(result) and math.isnan(overflowed))):
            return None
    if math.isnan(result) or math.isnan(expected):
        return "nan"
    return "inf" if math.isinf(result) or math.isinf(expected) else "accuracy"
