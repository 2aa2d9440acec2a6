"""Assertions for tests of your own kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from opdiff.cases import dtype_of
from opdiff.judge import Question, Rule, Truth
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation
from opdiff.report.words import failed_assertion
from opdiff.settings import Tolerance

__all__ = ["assert_close", "assert_matches"]


def assert_close(
    actual: ArrayLike, expected: ArrayLike, *, inputs: Sequence[ArrayLike] = (), max_ulp: float | None = None
) -> None:
    """Raise AssertionError unless each element of `actual` is within `max_ulp` of `expected`.

    `expected` is taken as the truth, so give it in float64 if you can. ULP are those of `actual`'s dtype, and
    the default is an elementwise op's tolerance. `inputs` of the result's shape are named with the worst.
    """
    __tracebackhide__ = True
    result, truth = np.asarray(actual), np.asarray(expected)
    if max_ulp is not None and not max_ulp >= 0:
        raise ValueError(f"max_ulp cannot be {max_ulp}. It takes a number of at least 0.")
    if result.shape != truth.shape:
        raise AssertionError(f"shape: {result.shape}, should be {truth.shape}")
    dtype = dtype_of(result)
    if dtype_of(truth).is_complex and not dtype.is_complex:
        raise AssertionError(f"dtype: {dtype.name}, should be complex")
    if not dtype.is_inexact and (dtype_of(truth).is_inexact or not np.array_equal(dtype.round(truth), truth)):
        # The judge would round or wrap the truth into the integer format, and hide that difference.
        result, dtype, max_ulp = result.astype(np.float64), dtype_of(np.empty(0)), 0
    aligned = [np.asarray(one) for one in inputs if np.shape(one) in (truth.shape, ())]
    operands = [np.broadcast_to(one, truth.shape)[None] for one in (*aligned, truth)]
    expectation = Expectation(
        dtype, Rule.ELEMENTWISE, lambda *arrays: Truth(arrays[-1], any_dtype=True), pointwise=True
    )
    tolerance = Tolerance() if max_ulp is None else Tolerance(max_ulp, max_ulp, max_ulp)
    if faults := judge(expectation, operands, [[result[None]]], Question(tolerance)).faults:
        # The last operand is the truth.
        named = (replace(fault, inputs=fault.inputs[:-1]) for fault in faults)
        raise AssertionError("\n".join(failed_assertion(fault, result.shape) for fault in named))


def assert_matches(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    dtypes: Any = None,
    grad: bool = False,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless `fn` gives what `reference` gives in float64, on `args` and on hard inputs.

    `fn` is written with JAX or PyTorch, and the reference with either or with NumPy. Float arrays and tensors
    in `args` are cast to each of `dtypes`, and also take tiny, large, offset and tied values. The error
    allowed is a few times what rounding the inputs does to the reference. `grad=True` checks the vjp too.
    Another `seed` gives other hard inputs.
    """
    __tracebackhide__ = True
    # Late, because it loads JAX.
    from opdiff.checks.kernel_test.check import first_failure

    if failure := first_failure(fn, reference, args, dtypes, grad, seed):
        raise AssertionError(failure)
