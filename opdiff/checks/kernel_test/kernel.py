"""The function under test, on the device in use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType
from opdiff.checks.kernel_test.arguments import Arguments, pytorch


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


class Kernel(ABC):
    """Takes float64 arrays that hold values of `dtypes`, and gives NumPy arrays of the function's dtypes."""

    framework: str
    dtype_text: str
    """How its users write a dtype, as a format for the name."""

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, cast: DType | None) -> None:
        self.dtypes = [cast or own for own in arguments.dtypes]

    @abstractmethod
    def result(self, values: Sequence[Array]) -> Any: ...

    @abstractmethod
    def gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]: ...


def narrowed(values: Sequence[Array], dtypes: Sequence[DType]) -> list[Array]:
    return [one.astype(dtype.numpy) for one, dtype in zip(values, dtypes, strict=True)]


class TorchKernel(Kernel):
    framework, dtype_text = "PyTorch", "torch.{}"

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, cast: DType | None) -> None:
        super().__init__(fn, arguments, cast)
        self._arguments = arguments
        self._call = pytorch().TorchCall(fn, arguments.tree, arguments.given, cast)

    def result(self, values: Sequence[Array]) -> Any:
        return self._call.result(self._arguments.leaves(narrowed(values, self.dtypes)))

    def gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        return self._arguments.gradients(self._call, narrowed(values, self.dtypes), cotangents)


class JaxKernel(Kernel):
    framework, dtype_text = "JAX", '"{}"'

    def __init__(self, fn: Callable[..., Any], arguments: Arguments, cast: DType | None) -> None:
        def call(floats: Sequence[Any]) -> Any:
            return fn(*arguments.with_floats(floats, jnp.asarray))

        # Without x64, JAX would hand a float64 example on as float32.
        self.dtypes = [
            cast or DTYPES[jax.dtypes.canonicalize_dtype(own.numpy).name] for own in arguments.dtypes
        ]
        self._forward = _JitIfPossible(call)
        self._backward = _JitIfPossible(lambda floats, cotangents: pulled_back(call, floats, cotangents))

    def result(self, values: Sequence[Array]) -> Any:
        return self._run(self._forward, values)

    def gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        return list(self._run(self._backward, values, cotangents))

    def _run(self, function: Callable[..., Any], values: Sequence[Array], *more: Any) -> Any:
        with jax.enable_x64(True) if any(dtype.bits == 64 for dtype in self.dtypes) else nullcontext():
            floats = narrowed(values, self.dtypes)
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
