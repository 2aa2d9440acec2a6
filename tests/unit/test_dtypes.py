import math

import numpy as np
import pytest

from opdiff.cases.dtypes import DTYPES, FLOATS, INTEGERS, dtype_pattern, join_parts, widen
from opdiff.cases.stream import Stream
from tests.unit import scalar_twin as twin


def hard_values(dtype):
    """Values of the format, the ties between them, the ties' neighbours, and all sizes of float64."""
    stream = Stream("dtypes", dtype.name)
    exact = dtype.from_bits(stream.bits((150,)))
    exact = np.append(exact[np.isfinite(exact)], [dtype.largest, dtype.smallest, dtype.smallest_normal, 0.0])
    with np.errstate(over="ignore"):
        ties = exact + np.array([float(twin.spacing(one, twin.FORMATS[dtype.name]) / 2) for one in exact])
        values = [exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    values += [stream.binades((50,), -1070, 1023), [np.inf, np.nan]]
    return np.concatenate([*values, *map(np.negative, values)])


def test_the_twin_knows_every_float_format():
    assert set(twin.FORMATS) == set(FLOATS)


@pytest.mark.parametrize("name", FLOATS)
def test_derived_properties_match_the_definition(name):
    dtype, form = DTYPES[name], twin.FORMATS[name]
    assert (dtype.precision, dtype.largest) == (form.precision, form.largest)
    assert dtype.smallest_normal == 2.0**form.least_exponent
    assert dtype.smallest == twin.spacing(0, form)
    assert (dtype.has_zero, dtype.has_negative_zero) == (form.zero, form.negative_zero)
    assert repr(dtype.overflow) == repr(float(form.overflow))
    assert dtype.has_nan == (name != "float4_e2m1fn")


@pytest.mark.parametrize("name", FLOATS)
def test_rounding_equals_the_twin(name):
    values = hard_values(DTYPES[name])
    expected = [repr(float(twin.nearest(value, twin.FORMATS[name]))) for value in values.tolist()]
    assert [repr(value) for value in DTYPES[name].round(values).tolist()] == expected


@pytest.mark.parametrize("name", FLOATS)
def test_spacing_equals_the_twin(name):
    values = hard_values(DTYPES[name])
    values = values[np.isfinite(values)]
    expected = [twin.spacing(value, twin.FORMATS[name]) for value in values.tolist()]
    assert DTYPES[name].spacing(values).tolist() == expected


@pytest.mark.parametrize("name", [name for name in FLOATS if DTYPES[name].bits <= 16])
def test_every_encoding_survives_widening_and_narrowing(name):
    dtype = DTYPES[name]
    encodings = np.arange(2**dtype.bits)
    values = dtype.from_bits(encodings)
    numbers = ~np.isnan(values)
    assert np.array_equal(dtype.narrow(values).view(f"u{dtype.numpy.itemsize}")[numbers], encodings[numbers])
    assert np.isnan(widen(dtype.narrow(values))[~numbers]).all()


def test_narrowing_rounds_once():
    just_above_a_tie = 1 + 2.0**-8 + 2.0**-40
    assert widen(DTYPES["bfloat16"].narrow(np.array(just_above_a_tie))) == 1 + 2.0**-7


def test_every_nan_narrows_to_the_same_bits():
    nans = np.array([0x7FF8 << 48, 0xFFF8 << 48, (0x7FFC << 48) + 1], np.uint64).view(np.float64)
    assert DTYPES["float32"].narrow(nans).view(np.uint32).tolist() == [0x7FC00000] * 3


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(name):
    dtype = DTYPES[name]
    values = Stream("wrap").bits((200,))
    expected = [(value - dtype.lowest) % 2**dtype.bits + dtype.lowest for value in values.tolist()]
    assert widen(dtype.narrow(values)).tolist() == expected


def test_flushing_keeps_signs_and_normal_values():
    dtype = DTYPES["complex64"]
    least = dtype.smallest_normal
    flushed = dtype.flush(join_parts(np.array([least, -least / 2]), np.array([least / 2, -least])))
    assert flushed.tolist() == [complex(least, 0), complex(0, -least)]
    assert math.copysign(1, flushed[1].real) == -1


def test_joining_parts_keeps_infinities_and_signed_zeros():
    assert repr(complex(join_parts(np.array(-0.0), np.array(np.inf)))) == "(-0+infj)"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("bf16", "bfloat16"), ("torch.float32", "float32"), ("FP8", "float8_*"), ("fp8_e5m2", "float8_e5m2")],
)
def test_common_spellings_name_a_dtype(typed, meant):
    assert dtype_pattern(typed) == meant
