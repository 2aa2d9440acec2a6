"""The function under test, on the device in use."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases.dtypes import Array, DType
from opdiff.checks.kernel_test.arguments import Arguments


def pulled_back(function: Callable[..., Any], floats: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The vjp of `function(floats)`, with one cotangent for each leaf. Those of integers are not used."""
    result, pull = jax.vjp(function, list(floats))
    leaves, tree = jax.tree.flatten(result)
    fitted = [
        cotangent.astype(leaf.dtype)
        if jnp.issubdtype(leaf.dtype, jnp.inexact)
        else np.zeros(leaf.shape, jax.dtypes.float0)
        for leaf, cotangent in zip(leaves, cotangents, strict=True)
    ]
    return list(pull(jax.tree.unflatten(tree, fitted))[0])


class Kernel:
    """Takes float64 arrays that hold values of `dtypes`, and gives NumPy arrays of the function's dtypes."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, dtypes: Sequence[DType]) -> None:
        def call(floats: Sequence[Any]) -> Any:
            return fn(*arguments.with_floats(floats, jnp.asarray))

        self.dtypes = dtypes
        self._forward = _JitIfPossible(call)
        self._backward = _JitIfPossible(lambda floats, cotangents: pulled_back(call, floats, cotangents))

    def result(self, values: Sequence[Array]) -> Any:
        return self._run(self._forward, values)

    def gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        return list(self._run(self._backward, values, cotangents))

    def _run(self, function: Callable[..., Any], values: Sequence[Array], *more: Any) -> Any:
        with jax.enable_x64(True) if any(dtype.bits == 64 for dtype in self.dtypes) else nullcontext():
            floats = [one.astype(dtype.numpy) for one, dtype in zip(values, self.dtypes, strict=True)]
            return jax.tree.map(np.asarray, function(jax.device_put(floats), *more))


class _JitIfPossible:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain = function
        self._jitted: Callable[..., Any] | None = jax.jit(function)

    def __call__(self, *args: Any) -> Any:
        if self._jitted:
            with suppress(Exception):
                return self._jitted(*args)
            # It may need concrete values. If the error is another, the plain call raises it too.
            self._jitted = None
        return self._plain(*args)
