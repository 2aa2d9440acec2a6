"""The NumPy forms of a model's convolutions, window sums and scatter-adds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from opdiff.checks.kernel.equation import Kernel
from opdiff.checks.kernel.facts import Facts
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.op import EquationOp
from opdiff.graph.primitives.sums import sum_of
from opdiff.judge import Question
from opdiff.report.words import circumstances

ROWS = np.int32([3, 0, 3, 9, -1, 3])
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolution(**options):
    def fn(x):
        kernel = x[:2, :3, : 4 // options.get("feature_group_count", 1), :4]
        return lax.conv_general_dilated(x, kernel, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)

    return fn


PROGRAMS = {
    "strided": convolution(window_strides=(2, 1), padding="SAME"),
    "dilated": convolution(
        window_strides=(1, 2), padding=((2, -1), (0, 1)), lhs_dilation=(2, 1), rhs_dilation=(1, 2)
    ),
    "groups of features": convolution(window_strides=(1, 1), padding="VALID", feature_group_count=2),
    "groups of images": convolution(window_strides=(1, 1), padding="VALID", batch_group_count=2),
    "pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
    "rows": lambda x: x.at[ROWS].add(jnp.sin(x[:1]), mode="drop"),
    "clipped": lambda x: x.at[1:3, ROWS].add(2.0, mode="clip"),
    "two indices": lambda x: x.at[ROWS % 4, :, ROWS[::-1] % 3].add(1.5),
    "one element": lambda x: x.at[1, 2, 3, 0].add(1.5),
    "batched": jax.vmap(lambda x: x.at[(x[:3, 0, 0] > 0) * 2].add(x[:3])),
}


def equations_of(fn, x):
    found = jaxprs.nested(jax.make_jaxpr(fn)(x))
    return [one for one in found if one.primitive.name.startswith(("conv_", "reduce_window", "scatter-add"))]


def operands_of(equation):
    """Indices leave the array on both sides, unless the equation promises that they do not."""
    low, high = (0, 3) if "PROMISE" in str(equation.params.get("mode")) else (-1, 7)
    return [
        normal(*one.shape).astype(one.dtype)
        if jaxprs.is_inexact(one)
        else RANDOM.integers(low, high, one.shape, one.dtype)
        for one in (name.aval for name in equation.invars)
    ]


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_form_and_those_of_its_gradient_are_what_jax_computes(name):
    equations = equations_of(
        jax.value_and_grad(lambda x: jnp.sin(PROGRAMS[name](x)).sum()), normal(4, 6, 7, 4)
    )
    assert equations
    for equation in equations:
        program = EquationOp(equation)
        operands = operands_of(equation)
        function = sum_of(program.name, program.params, operands, equation.outvars[0].aval)
        np.testing.assert_allclose(function(*operands), program.real(operands)[0], rtol=1e-4, atol=1e-4)


def faults(fn, shape, result_of):
    """In bfloat16, for the result that `result_of` makes of the truth and the operands."""
    (equation,) = equations_of(fn, jnp.zeros(shape, jnp.bfloat16))
    program = EquationOp(equation)
    operands = operands_of(equation)
    (true,) = program.references(operands)
    kernel = Kernel(Facts(program.name, 1, params=program.params, outputs=["bfloat16"]), [true[None]])
    result = result_of(true, *operands).astype(jnp.bfloat16)
    return kernel.judge([one[None] for one in operands], [[result[None]]], Question()).faults


def test_one_short_column_of_a_bfloat16_convolution_is_a_fault():
    fn, shape, factors = PROGRAMS["strided"], (4, 16, 32, 4), np.where(np.arange(32) == 31, 0.8, 1)[:, None]
    assert not faults(fn, shape, lambda true, *_: true)
    (fault,) = faults(fn, shape, lambda true, *_: true * factors)
    assert circumstances(fault) == ""


def test_a_long_window_that_is_added_in_bfloat16_says_so():
    def fn(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 1024), (1, 1), "VALID")

    (fault,) = faults(fn, (32, 1024), lambda _, x: np.add.accumulate(x, 1)[:, -1:])
    assert "short accumulator" in circumstances(fault)
