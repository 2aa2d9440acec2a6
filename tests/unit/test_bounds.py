"""Every bound can fail: in any dtype and for any number of terms, a gross error never passes."""

import numpy as np
import pytest

from opdiff.cases.dtypes import COMPLEX, DTYPES, SIGNED_FLOATS, map_parts
from opdiff.judge.truth import Rule, Truth
from opdiff.report.words import circumstances
from tests.unit.judging import findings, held, verdict_of

GROSS = {"zeros": 0, "the wrong sign": -1, "a fifth short": 0.8}
TERMS = [2**power for power in (0, 4, 9, 16, 20, 24)]


def drawn(rule, dtype, terms, count, has_one_sign, seed):
    """The truth of `count` results as normal terms give it, with values that the dtype holds well."""
    random = np.random.default_rng([seed, terms])
    real, imag = random.standard_normal((2, count))
    size = min(dtype.largest / 4, 4.0)
    value = real + 1j * imag if dtype.is_complex else real
    value = size * (1 + np.abs(real) / 4 if has_one_sign else value + np.sign(real) / 4)
    scales = {
        Rule.SUM: np.abs(value) if has_one_sign else np.maximum(0.8 * size * terms**0.5, np.abs(value)),
        Rule.COMPOSITE: np.abs(value) * random.uniform(1, 12, count),
    }
    return Truth(value, scales.get(rule), terms, rule=rule, dtype=dtype.name)


def passes(truth, result, dtype, **options):
    held_result = result if dtype.has_nan else np.clip(result, dtype.lowest, dtype.largest)
    options |= {"dtype": dtype.name, "pointwise": False}
    verdict = verdict_of(lambda _: truth, [1.0], held_result, *options.pop("beside", ()), **options)
    return all(cause == "subnormal" for cause, _ in findings(verdict))


@pytest.mark.parametrize("dtype", [*SIGNED_FLOATS, *COMPLEX])
@pytest.mark.parametrize("rule", [rule for rule in Rule if rule not in (Rule.EXACT, Rule.RESIDUAL)])
def test_a_gross_error_never_passes_and_the_nearest_value_does(rule, dtype):
    dtype = DTYPES[dtype]
    # With under four bits, a fifth is within one rounding of a single value.
    counts = (64, 1) if dtype.precision >= 4 else (64,)
    for seed, terms in enumerate(TERMS if rule.accumulates else [1]):
        for count, has_one_sign in ((count, sign) for count in counts for sign in (False, True)):
            truth = drawn(rule, dtype, terms, count, has_one_sign, seed)
            assert passes(truth, truth.value, dtype), (terms, count, has_one_sign)
            for name, factor in GROSS.items():
                wrong = map_parts(lambda part, factor=factor: factor * part, truth.value)
                assert not passes(truth, wrong, dtype), (name, terms, count, has_one_sign)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
def test_a_gross_residual_never_passes(dtype):
    for order in TERMS:
        truth = Truth(np.zeros(1), 1.0, order, rule=Rule.RESIDUAL, dtype=dtype)
        assert passes(truth, np.full(1, DTYPES[dtype].roundoff), DTYPES[dtype])
        assert not any(passes(truth, np.full(1, 1 - factor), DTYPES[dtype]) for factor in GROSS.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_a_gross_change_between_two_runners_never_passes(dtype):
    truth = drawn(Rule.SUM, DTYPES[dtype], 2**24, 64, False, 0)
    for factor in GROSS.values():
        assert not passes(truth, factor * truth.value, DTYPES[dtype], peers=True, beside=[truth.value])


def test_a_promised_precision_excuses_no_gross_error():
    truth = drawn(Rule.SUM, DTYPES["float32"], 2**16, 64, False, 0)
    promised = Truth(truth.value, truth.scale, truth.terms, rule=Rule.SUM, operand_bits=8)
    assert passes(promised, truth.value * 1.01, DTYPES["float32"])
    assert not any(passes(promised, factor * truth.value, DTYPES["float32"]) for factor in GROSS.values())


def summed(terms, result, dtype):
    def truth(x):
        return Truth(x.sum(-1), np.abs(x).sum(-1), x.shape[-1])

    return verdict_of(truth, [terms], result, dtype=dtype, rule=Rule.SUM, pointwise=False)


def normal_terms(dtype, *shape):
    return held(np.random.default_rng(shape).standard_normal(shape), dtype)


def running(terms, dtype):
    total = np.zeros(terms.shape[:-1])
    for term in np.moveaxis(terms, -1, 0):
        total = DTYPES[dtype].round(total + term)
    return total


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("signs", [np.positive, np.abs], ids=["both signs", "one sign"])
def test_a_running_sum_in_16_bits_is_a_finding_that_says_so(dtype, signs):
    terms = signs(normal_terms(dtype, 32, 4096))
    (fault,) = summed(terms, running(terms, dtype), dtype).faults
    assert circumstances(fault) == f"errors of the size that a short accumulator in {dtype} gives"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sum_in_short_blocks_passes_in_16_bits(dtype):
    terms = normal_terms(dtype, 32, 16, 16, 16)
    result = running(running(running(terms, dtype), dtype), dtype)
    assert findings(summed(terms.reshape(32, -1), result, dtype)) == []


@pytest.mark.parametrize("factor", GROSS.values())
def test_a_gross_error_is_not_put_down_to_the_accumulator(factor):
    terms = normal_terms("bfloat16", 32, 4096)
    (fault,) = summed(terms, factor * terms.sum(-1), "bfloat16").faults
    assert circumstances(fault) == ""


def test_one_short_result_is_not_put_down_to_the_accumulator():
    terms = np.abs(normal_terms("bfloat16", 256, 2048))
    (fault,) = summed(terms, terms.sum(-1) * np.where(np.arange(256), 1, 0.8), "bfloat16").faults
    assert circumstances(fault) == ""


def test_one_term_of_five_hundred_may_not_be_dropped_in_bfloat16():
    terms = normal_terms("bfloat16", 64, 512)
    assert findings(summed(terms, terms[:, 1:].sum(-1), "bfloat16")) == [("accuracy", "subject")]


def test_a_whole_float16_draw_may_not_be_flushed():
    terms = normal_terms("float16", 32, 8) * 2.0**-18
    assert ("accuracy", "subject") in findings(summed(terms, np.zeros(32), "float16"))


def test_a_long_float16_sum_that_fits_may_not_overflow():
    terms = normal_terms("float16", 2**18)
    assert findings(summed(terms, np.inf, "float16")) == [("inf", "subject")]


def test_a_running_float32_sum_of_millions_fails_and_a_pairwise_one_passes():
    terms = np.full(2**22, np.float32(0.1))
    assert findings(summed(terms, terms.sum(), "float32")) == []
    assert findings(summed(terms, terms.cumsum()[-1], "float32")) == [("accuracy", "subject")]
