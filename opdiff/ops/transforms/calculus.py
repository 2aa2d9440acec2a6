"""The derivatives that opdiff asks for, written once for every framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, Dims
from opdiff.ops.record import Function

WEIGHTS = 67


class Calculus(ABC):
    """A framework's differentiation. Functions return a list of tensors."""

    @abstractmethod
    def jvp(self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def vjp(self, function: Function, primals: Sequence[Any], seed: Callable[[Any], Any]) -> list[Any]:
        """`seed(output)` is that output's cotangent. Complex gradients follow JAX's convention."""

    @abstractmethod
    def ones_like(self, like: Any) -> Any: ...

    @abstractmethod
    def take(self, weights: Any, index: Array, like: Any) -> Any:
        """`weights[..., index]`, in the dtype of `like`."""

    @abstractmethod
    def inexact_leaves(self, outputs: Any) -> list[Any]: ...


def weight_index(dims: Dims) -> Array:
    """Which weight is the tangent or cotangent of each element of an array."""
    return (np.arange(math.prod(dims)) % WEIGHTS).reshape(dims)


@dataclass(frozen=True)
class Derivative:
    reverse: bool
    order: int = 1

    def of_elements(self, calculus: Calculus, function: Function, moving: Sequence[int]) -> Function:
        """For a pointwise op: the derivative along each of the `moving` operands, an output each."""

        def slope(inner: Function, x: Any) -> list[Any]:
            if self.reverse:
                return calculus.vjp(inner, [x], calculus.ones_like)
            return calculus.jvp(inner, [x], [calculus.ones_like(x)])

        def along(at: int, operands: Sequence[Any]) -> Any:
            inner = _of_some(calculus, function, operands, [at])
            for _ in range(self.order):
                inner = partial(slope, inner)
            return inner(operands[at])[0]

        return lambda *operands: [along(at, operands) for at in moving]

    def weighted(self, calculus: Calculus, function: Function, moving: Sequence[int]) -> Function:
        """For any other op. A last operand holds the weights, so that no compiler can fold them."""

        def derivative(*operands: Any) -> list[Any]:
            *operands_, weights = operands
            inner, primals = _of_some(calculus, function, operands_, moving), [operands[at] for at in moving]

            def seed(like: Any) -> Any:
                return calculus.take(weights, weight_index(tuple(like.shape[weights.ndim - 1 :])), like)

            if self.reverse:
                return calculus.vjp(inner, primals, seed)
            return calculus.jvp(inner, primals, [seed(one) for one in primals])

        return derivative


def _of_some(
    calculus: Calculus, function: Function, operands: Sequence[Any], moving: Sequence[int]
) -> Function:
    def of_moving(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        outputs = calculus.inexact_leaves(function(*(moved.get(at, one) for at, one in enumerate(operands))))
        if not outputs:
            raise NotImplementedError("no output is floating-point, so there is no derivative")
        return outputs

    return of_moving
