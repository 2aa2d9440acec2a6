"""The truths and bounds of the layers."""

import math

import gmpy2
import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import widen
from opdiff.cases.stream import Stream
from opdiff.judge.case import judge
from opdiff.judge.question import Question
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec, Tolerance
from tests.verdicts import decide

LAYERS = [op for op in BUILT_IN.values() if op.category == "nn"]


def case_of(name, variant=None, inputs="normal", shape=None):
    op = BUILT_IN[name]
    chosen = op.variant(variant) if variant else op.variants[0]
    return Case(name, chosen.name, "float32", shape or (chosen.shapes or op.shapes).quick[-1], inputs)


def truth(name, *operands, variant=None):
    with np.errstate(all="ignore"):
        return BUILT_IN[name].expectation(case_of(name, variant)).truth(*map(np.asarray, operands))


def causes(case, function):
    """What the judge says of a float32 implementation in NumPy."""
    op = BUILT_IN[case.op]
    inputs = op.inputs(case, 42)
    with np.errstate(all="ignore"):
        outputs = np.stack([function(*draw) for draw in zip(*inputs, strict=True)])
    return [fault.cause for fault in judge(op.expectation(case), inputs, [[outputs]], Question()).faults]


IMAGE = np.arange(9.0).reshape(1, 1, 3, 3)


@pytest.mark.parametrize(
    ("name", "variant", "operands", "expected"),
    [
        ("softmax", None, [[0, math.log(3), -np.inf]], [0.25, 0.75, 0]),
        ("softmax", None, [[0, np.inf]], [np.nan, np.nan]),
        ("softmax", "first_axis", [[[0.0, 5.0], [0.0, 5.0]]], [[0.5, 0.5], [0.5, 0.5]]),
        ("log_softmax", None, [[0.0, -100.0]], [-math.exp(-100), -100]),
        ("logsumexp", None, [[1000.0, 1000.0]], [1000 + math.log(2)]),
        ("logsumexp", None, [[[np.inf, 0], [-np.inf, -np.inf]]], [[np.inf], [-np.inf]]),
        ("cross_entropy", "mean", [[[0, math.log(3)], [0, 0]], [0, 1]], 1.5 * math.log(2)),
        ("gelu", "erf", [[1.0]], [0.8413447460685429]),
        ("gelu", "tanh", [[1.0]], [(1 + math.tanh(math.sqrt(2 / math.pi) * 1.044715)) / 2]),
        ("silu", None, [[math.log(3), np.inf]], [0.75 * math.log(3), np.inf]),
        ("softplus", None, [[0.0, -100.0]], [math.log(2), math.exp(-100)]),
        ("variance", None, [[1.0, 3.0]], 1),
        ("variance", "unbiased", [[1.0, 3.0]], 2),
        ("layer_norm", None, [[1.0, 3.0], [2.0, 2.0], [0.0, 1.0]], np.array([-2, 2]) / 1.00001**0.5 + [0, 1]),
        ("rms_norm", None, [[1.0, 7.0], [1.0, 2.0]], np.array([1, 14]) / 25.00001**0.5),
        ("max_pool", None, [IMAGE], [[[[4, 5], [7, 8]]]]),
        ("avg_pool", None, [IMAGE], np.array([[[[8, 12], [20, 24]]]]) / 9),
        ("avg_pool", "without_padding", [IMAGE], [[[[2, 3], [5, 6]]]]),
        ("resize", "linear", [[[[[0.0, 10.0]]]]], [[[[0, 1, 5, 9, 10]] * 2]]),
    ],
)
def test_truths_match_values_derived_by_hand(name, variant, operands, expected):
    np.testing.assert_allclose(truth(name, *operands, variant=variant).value, expected, rtol=1e-14)


def test_causal_attention_averages_the_values_so_far_when_logits_are_equal():
    zeros, values = np.zeros((1, 3, 1, 1)), np.array([3.0, 5.0, 10.0]).reshape(1, 3, 1, 1)
    np.testing.assert_allclose(
        truth("attention", zeros, zeros, values, variant="causal").value.ravel(), [3, 4, 6]
    )


@pytest.mark.parametrize(
    ("name", "variant"), [("gelu", "erf"), ("gelu", "tanh"), ("silu", None), ("softplus", None)]
)
def test_mpfr_agrees_with_the_float64_truth(name, variant):
    x = np.linspace(-12, 12, 25)
    exact = BUILT_IN[name].expectation(case_of(name, variant)).exact
    with gmpy2.context(precision=100):
        expected = [float(exact(gmpy2.mpfr(one))) for one in x]
    np.testing.assert_allclose(truth(name, x, variant=variant).value, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "logsumexp", "variance", "standardize", "silu", "gelu"]
)
def test_the_scale_is_the_sensitivity_that_finite_differences_show(name):
    x, step = 3 * Stream("scale").normal((7,)), 1e-6
    nudged = [
        truth(name, x * (1 + step * unit)).value - truth(name, x * (1 - step * unit)).value
        for unit in np.eye(7)
    ]
    expected = np.abs(truth(name, x).value) + np.abs(nudged).sum(0) / (2 * step)
    # The norms bound the sum by the triangle inequality.
    ratio = truth(name, x).scale / expected
    assert (ratio > 0.999).all() and (ratio < (4 if name == "standardize" else 1.001)).all()


def two_pass_variance(x):
    return np.square(x - x.mean(-1, keepdims=True)).mean(-1)


def one_pass_variance(x):
    return np.square(x).mean(-1) - np.square(x.mean(-1))


def layer_norm_by(variance):
    return lambda x, weight, bias: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(np.abs(variance(x))[..., None] + 1e-5) * weight + bias
    )


@pytest.mark.parametrize("shape", ["33x7", "4099"])
@pytest.mark.parametrize("inputs", ["normal", "uniform", "wide", "special", "structured"])
def test_a_healthy_float32_layer_norm_passes(shape, inputs):
    assert causes(case_of("layer_norm", inputs=inputs, shape=shape), layer_norm_by(two_pass_variance)) == []
    assert causes(case_of("variance", inputs=inputs, shape=shape), two_pass_variance) == []


def test_a_variance_summed_in_turn_passes():
    def in_turn(x):
        return np.add.accumulate(np.square(x - x.mean()))[-1] / np.float32(len(x))

    assert causes(case_of("variance", inputs="wide", shape="4099"), in_turn) == []


@pytest.mark.parametrize("shape", ["33x7", "4099"])
def test_a_one_pass_variance_fails_on_offset_data(shape):
    assert causes(case_of("variance", inputs="structured", shape=shape), one_pass_variance) == ["accuracy"]
    layer_norm = case_of("layer_norm", inputs="structured", shape=shape)
    assert causes(layer_norm, layer_norm_by(one_pass_variance)) == ["accuracy"]


def test_a_softmax_that_does_not_subtract_its_maximum_fails():
    assert "nan" in causes(
        case_of("softmax", inputs="uniform"), lambda x: np.exp(x) / np.exp(x).sum(-1)[:, None]
    )


@pytest.mark.parametrize("op", LAYERS, ids=lambda op: op.name)
def test_jax_passes_on_normal_inputs_and_an_error_of_a_thousandth_does_not(op):
    case = case_of(op.name)
    inputs = op.inputs(case, 42)
    outcome = JaxRunner(RunnerSpec()).run(OpProgram(op, case), inputs)
    assert decide(op, case, inputs, outcome, None, Tolerance()).status in ("exact", "close")
    spoiled = case.dtype.narrow(widen(outcome.outputs[0]) * 1.001)
    assert judge(op.expectation(case), inputs, [[spoiled]], Question()).status == "diff"


def test_one_nan_pixel_reaches_only_its_neighbours():
    image = np.ones((1, 1, 4, 4))
    image[0, 0, 0, 0] = np.nan
    spoiled = np.isnan(truth("resize", image).value[0, 0])
    assert spoiled[:4, :4].all() and spoiled.sum() == 16
