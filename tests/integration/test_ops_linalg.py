"""Dots, convolutions, transforms, factorisations and solves: their truths, and what their judging catches."""

import hashlib
from functools import cache

import numpy as np
import pytest
from jax import lax

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, widen
from opdiff.judge.fault import Blame, Cause
from opdiff.judge.verdict import Status
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.families import convolutions, dots, grouped_dots
from opdiff.report.words import cell
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from opdiff.store.record import Outcome
from tests.verdicts import decide

SHORT, LONG = "33x7__7x19", "32x1024__1024x16"


def case_of(name, variant=None, dtype="float32", shape=None, inputs="normal"):
    op = BUILT_IN[name]
    chosen = op.variant(variant) if variant else op.variants[0]
    return Case(name, chosen.name, dtype, shape or (chosen.shapes or op.shapes).quick[0], inputs)


def inputs_of(case):
    return BUILT_IN[case.op].inputs(case, 42)


@cache
def jax_outputs(case):
    return JaxRunner(RunnerSpec()).run(OpProgram(BUILT_IN[case.op], case), inputs_of(case)).outputs


def faults(case, *outputs):
    outcome = Outcome(Status.RECORDED, outputs)
    return decide(BUILT_IN[case.op], case, inputs_of(case), outcome, None, Tolerance()).faults


def truth(name, *operands, **params):
    return BUILT_IN[name].truth(*map(np.array, operands), **params).value.tolist()


def cut(values, bits):
    mantissa, exponent = np.frexp(widen(values))
    return np.ldexp(np.rint(np.ldexp(mantissa, bits)), exponent - bits)


def product_of_cut_operands(case, bits):
    lhs, rhs = inputs_of(case)
    return (cut(lhs, bits) @ cut(rhs, bits)).astype(np.float32)


@pytest.mark.parametrize("shape", [SHORT, LONG])
@pytest.mark.parametrize("family", ["normal", "uniform", "wide", "structured"])
def test_a_float32_dot_passes_in_any_order(shape, family):
    case = case_of("dot", shape=shape, inputs=family)
    lhs, rhs = inputs_of(case)
    terms = lhs[:, :, None, :] * rhs.swapaxes(1, 2)[:, None]
    for ordered in (terms, terms[..., ::-1], np.sort(terms)):
        assert not faults(case, np.cumsum(ordered, -1, np.float32)[..., -1])


@pytest.mark.parametrize("shape", [SHORT, LONG])
@pytest.mark.parametrize("bits", [11, 8])
def test_a_dot_of_cut_operands_fails_and_says_how_many_bits_it_kept(shape, bits):
    case = case_of("dot", "precision_highest", shape=shape)
    (fault,) = faults(case, product_of_cut_operands(case, bits))
    assert (fault.cause, fault.blame) == (Cause.ACCURACY, Blame.SUBJECT)
    assert abs(fault.bits_kept - bits) <= 1


@pytest.mark.parametrize(
    ("name", "variant", "enough", "too_few"),
    [
        ("dot", "precision_high", 11, 8),
        ("dot", "precision_default", 8, 4),
        ("dot_general", "algorithm_tf32_tf32_f32", 11, 7),
        ("dot_general", "algorithm_bf16_bf16_f32_x3", 16, 11),
        ("dot_general", "algorithm_f32_f32_f32", 24, 16),
    ],
)
def test_a_stated_precision_is_held_to_its_promise(name, variant, enough, too_few):
    case = case_of(name, variant)
    assert not faults(case, product_of_cut_operands(case, enough))
    assert faults(case, product_of_cut_operands(case, too_few))


def test_the_name_of_a_variant_tells_whether_it_states_a_precision():
    for op in (*dots.OPS, *grouped_dots.OPS, *convolutions.OPS):
        for variant in op.variants:
            assert variant.name.startswith(("precision_", "algorithm_")) == ("precision" in variant.params)


def test_every_dot_algorithm_of_the_installed_jax_has_a_variant():
    stated = {variant.params.get("precision") for variant in BUILT_IN["dot_general"].variants}
    assert set(lax.DotAlgorithmPreset.__members__) <= stated


def test_grouped_dots_by_hand():
    lhs, rhs = [[1.0], [2.0], [3.0]], [[[10.0]], [[7.0]], [[100.0]]]
    assert truth("ragged_dot", lhs, rhs, [1, 0, 2]) == [[10], [200], [300]]
    ones = np.ones((3, 1))
    assert truth("ragged_dot_general", [[1.0, 2, 3]], ones, [2, 1], ragged="contraction") == [[[3]], [[3]]]
    assert truth("scaled_dot", np.ones((1, 64)), np.ones((64, 1)), [[1.0, 4]], [[0.5], [2]]) == [[16 + 256]]
    places = np.arange(8.0)[:, None]
    assert truth("dot_general_ext", [[7.0, 9]], places, [[1, 2]], sparse=True) == [[7 * 1 + 9 * 6]]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"padding": "VALID"}, [21, 32, 43]),
        ({"padding": "SAME"}, [21, 32, 43, 4]),
        ({"padding": "SAME_LOWER"}, [10, 21, 32, 43]),
        ({"padding": "VALID", "window_strides": (2,)}, [21, 43]),
        ({"padding": "VALID", "rhs_dilation": (2,)}, [31, 42]),
        ({"padding": ((-1, 1),), "lhs_dilation": (2,)}, [20, 2, 30, 3, 40, 4]),
    ],
)
def test_convolutions_by_hand(params, expected):
    assert truth("conv_general_dilated", [[[1.0, 2, 3, 4]]], [[[1.0, 10]]], **params) == [[expected]]


def test_a_nan_stays_in_its_group_of_a_convolution():
    result = truth("conv_general_dilated", [[[1.0], [np.nan]]], np.ones((2, 1, 1)), feature_group_count=2)
    np.testing.assert_equal(result, [[[1], [np.nan]]])


def test_transforms_by_hand():
    assert truth("fft", [0, 1 + 0j, 0, 0]) == [1, -1j, -1, 1j]
    assert truth("fft", [0, 4 + 0j, 0, 0], kind="ifft") == [1, 1j, -1, -1j]
    assert truth("fft", [1.0, 2, 3, 4], kind="rfft") == [10, -2 + 2j, -2]
    assert truth("fft", [10, -2 + 2j, -2], kind="irfft") == [1, 2, 3, 4]


def test_the_input_of_irfft_is_the_spectrum_of_a_real_signal():
    (spectrum,) = map(widen, inputs_of(case_of("fft", "irfft_3d", "complex64")))
    again = np.fft.rfftn(np.fft.irfftn(spectrum, axes=(-3, -2, -1)), axes=(-3, -2, -1))
    np.testing.assert_allclose(again, spectrum, atol=1e-12)


def test_a_long_transform_of_cut_operands_fails():
    case = case_of("fft", dtype="complex64", shape="4099")
    (x,) = inputs_of(case)
    assert not faults(case, np.fft.fft(x))
    assert faults(case, np.fft.fft(cut(x.real, 8) + 1j * cut(x.imag, 8)).astype(np.complex64))


@pytest.mark.parametrize(
    ("name", "variant", "dtype"),
    [
        ("cholesky", None, "complex64"),
        ("lu", None, "float32"),
        ("qr", None, "float64"),
        ("hessenberg", None, "complex64"),
        ("tridiagonal", "upper", "complex64"),
        ("householder_product", None, "complex64"),
        ("ormqr", None, "float32"),
        ("symmetric_product", None, "float32"),
        ("eig", None, "float32"),
        ("eig", "both_vectors", "complex128"),
        ("eigh", "upper", "float32"),
        ("svd", None, "float32"),
        ("svd", "values", "float64"),
        ("schur", None, "float32"),
        ("qdwh", None, "float32"),
        ("triangular_solve", "right_upper_adjoint", "complex64"),
        ("tridiagonal_solve", None, "float64"),
    ],
)
def test_a_fault_in_any_output_is_caught(name, variant, dtype):
    case = case_of(name, variant, dtype)
    outputs = jax_outputs(case)
    assert not faults(case, *outputs)
    for at, output in enumerate(outputs):
        wrong = output * (1 + 2**14 * DTYPES[dtype].roundoff) if output.dtype.kind in "fc" else output * False
        assert faults(case, *outputs[:at], wrong, *outputs[at + 1 :]), f"output {at}"


def test_vectors_of_the_other_sign_or_phase_stay_quiet():
    phases = np.complex64([1, -1, 1j, -1, -1j, 1, -1])
    vectors, values = jax_outputs(case := case_of("eigh", dtype="complex64"))
    assert not faults(case, vectors * phases, values)
    q, r = jax_outputs(case := case_of("qr", dtype="complex64"))
    assert not faults(case, q * phases, phases.conj()[:, None] * r)
    assert faults(case, q * phases, r)


def test_factors_that_multiply_out_but_lack_their_structure_are_caught():
    vectors, values = jax_outputs(case := case_of("eigh"))
    assert [fault.cause for fault in faults(case, vectors[..., ::-1], values[..., ::-1])] == [Cause.VALUE]
    (lower,) = jax_outputs(case := case_of("cholesky"))
    assert [fault.cause for fault in faults(case, -lower)] == [Cause.VALUE]
    q, r = jax_outputs(case := case_of("qr"))
    (fault,) = faults(case, 2 * q, r / 2)
    assert "Q^H Q = I" in cell(fault)["detail"]


def test_one_eigenpair_cannot_stand_in_for_all():
    values, vectors = jax_outputs(case := case_of("eig", "right_vectors"))
    assert faults(case, values[..., [0] * 7], vectors[..., [0] * 7])


@pytest.mark.parametrize("name", ["cholesky", "triangular_solve", "tridiagonal_solve"])
def test_a_singular_matrix_has_no_wrong_answer(name):
    (output,) = jax_outputs(case := case_of(name, inputs="edges"))
    assert not faults(case, output)
    assert not faults(case, np.ones_like(output))


def test_a_nan_excuses_its_own_matrix_and_no_other_in_the_batch():
    (lower,) = jax_outputs(case := case_of("cholesky", inputs="special"))
    assert not faults(case, lower)
    assert [fault.cause for fault in faults(case, np.full_like(lower, np.nan))] == [Cause.NAN]


def test_structured_matrices_are_ill_conditioned_or_repeat_their_eigenvalues():
    (matrices,) = inputs_of(case_of("eigh", dtype="complex128", shape="33x33", inputs="structured"))
    falling, repeated = np.linalg.eigvalsh(matrices[:2])
    assert falling[-1] / falling[0] == pytest.approx(2**26)
    np.testing.assert_allclose(repeated, [1] * 17 + [2] * 16)


def test_matrices_have_the_same_bits_on_every_machine():
    digest = hashlib.sha256()
    for name in ("qr", "cholesky", "triangular_solve", "tridiagonal_solve", "ormqr"):
        for family in BUILT_IN[name].families(case_of(name)):
            for array in inputs_of(case_of(name, dtype="complex128", inputs=family)):
                digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == "a05a875babd843ed"
