"""The reference, in float64 on the CPU."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, widen
from opdiff.checks.kernel_test.arguments import Arguments, pytorch
from opdiff.checks.kernel_test.kernel import narrowed, pulled_back
from opdiff.graph.jax.wide import Widening, on_the_cpu_with_x64, to_wide


class Reference(ABC):
    framework: str

    def __init__(self, reference: Callable[..., Any], arguments: Arguments) -> None:
        self._reference, self._arguments = reference, arguments
        self.example = self._call(arguments.examples)
        self._leaves = jax.tree.leaves(self.example)

    def beside(self, dtypes: Sequence[DType]) -> "Reference":
        """The reference for a kernel that has arguments of these dtypes."""
        return self

    def refuse_unless_wide(self, framework: str) -> None:
        """`framework` is the kernel's."""
        for leaf in self._leaves:
            if leaf.dtype.name not in DTYPES and leaf.dtype.kind not in "fc":
                raise ValueError(f"the reference returned {leaf.dtype} values. It must return numbers.")
            if leaf.dtype.name in DTYPES and dtype_of(leaf).is_inexact and dtype_of(leaf).real.bits < 64:
                raise ValueError(
                    f"the reference returned {leaf.dtype} for float64 arguments, which is too coarse to be "
                    f"the truth. Take its casts out, or write it in {framework}."
                )

    def results(self, values: Sequence[Array]) -> list[Array]:
        """The leaves of the result. They are NaN where the reference refuses the input."""
        with suppress(Exception):
            leaves = [_inexact(leaf) for leaf in jax.tree.leaves(self._call(values))]
            if [leaf.shape for leaf in leaves] == [leaf.shape for leaf in self._leaves]:
                return leaves
        return [np.full(leaf.shape, np.nan) for leaf in self._leaves]

    def dtypes(self, given: Sequence[DType]) -> list[DType]:
        """The format that it asks of each result, for arguments of these dtypes.

        That is the coarsest of theirs, unless the result is discrete or the reference casts it to less.
        """
        coarsest = max(given, key=lambda one: one.roundoff)
        asked = [coarsest if leaf.dtype.kind in "fc" else DTYPES["int64"] for leaf in self._leaves]
        if (own := self._own_dtypes(given)) is None:
            return asked
        return [
            cast if cast.is_inexact and usual.is_inexact and cast.roundoff > usual.roundoff else usual
            for cast, usual in zip(own, asked, strict=True)
        ]

    @property
    def has_autodiff(self) -> bool:
        return self._vjp is not None

    def gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        assert self._vjp is not None
        return list(self._vjp(list(values), list(cotangents)))

    @abstractmethod
    def _call(self, values: Sequence[Array]) -> Any: ...

    @abstractmethod
    def _own_dtypes(self, given: Sequence[DType]) -> list[DType] | None:
        """Those of its results when nothing is widened, or None if it does not take these."""

    @cached_property
    def _vjp(self) -> Callable[..., Any] | None:
        return self._autodiff()

    @abstractmethod
    def _autodiff(self) -> Callable[..., Any] | None: ...


class TorchReference(Reference):
    framework = "PyTorch"

    def __init__(
        self, reference: Callable[..., Any], arguments: Arguments, computed_in: str = "float32"
    ) -> None:
        epsilon = 2 * DTYPES[computed_in].roundoff
        self._wide = pytorch().WideTorchCall(reference, arguments.tree, arguments.given, epsilon)
        super().__init__(reference, arguments)

    def beside(self, dtypes: Sequence[DType]) -> Reference:
        is_wide = all(one.bits == 64 for one in dtypes)
        return TorchReference(self._reference, self._arguments, "float64") if is_wide else self

    def _call(self, values: Sequence[Array]) -> Any:
        return self._wide.result(self._arguments.leaves(values))

    def _own_dtypes(self, given: Sequence[DType]) -> list[DType] | None:
        arguments = self._arguments
        plain = pytorch().TorchCall(self._reference, arguments.tree, arguments.given)
        try:
            result = plain.result(arguments.leaves(narrowed(arguments.examples, given)))
        except (RuntimeError, TypeError, ValueError, AssertionError):
            return None
        return list(map(dtype_of, jax.tree.leaves(result)))

    def _autodiff(self) -> Callable[..., Any] | None:
        arguments = self._arguments
        leaves, cotangents = arguments.leaves(arguments.examples), list(map(_inexact, self._leaves))
        # It may leave autograd, as under `no_grad`, or overwrite a value that its backward pass needs.
        with suppress(RuntimeError):
            if self._wide.gradients(leaves, arguments.differentiated, cotangents):
                return self._gradients
        return None

    def _gradients(self, values: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        with suppress(Exception):  # As in `results`, it may refuse an input.
            return self._arguments.gradients(self._wide, values, cotangents)
        return [np.full(one.shape, np.nan) for one in values]


class ArrayReference(Reference):
    """One that JAX can trace has its casts and constants widened. Any other is called with NumPy arrays."""

    framework = "JAX or NumPy"

    def __init__(self, reference: Callable[..., Any], arguments: Arguments) -> None:
        self._traced = lambda floats: reference(*arguments.with_floats(floats, jnp.asarray))
        self._compiled = _in_float64(self._traced, arguments.examples)
        super().__init__(reference, arguments)

    def _own_dtypes(self, given: Sequence[DType]) -> list[DType] | None:
        if not self._compiled:
            return None
        pairs = zip(self._arguments.examples, given, strict=True)
        shapes = [jax.ShapeDtypeStruct(one.shape, dtype.numpy) for one, dtype in pairs]
        try:
            with on_the_cpu_with_x64(), warnings.catch_warnings(action="ignore"):
                return list(map(dtype_of, jax.tree.leaves(jax.eval_shape(self._traced, shapes))))
        except (TypeError, ValueError, NotImplementedError):
            return None

    def _autodiff(self) -> Callable[..., Any] | None:
        # Differentiated before it is widened, which would drop its own derivative rules.
        return self._compiled and _in_float64(
            lambda floats, cotangents: pulled_back(self._traced, floats, cotangents),
            self._arguments.examples,
            [_inexact(leaf) for leaf in self._leaves],
        )

    def _call(self, values: Sequence[Array]) -> Any:
        if self._compiled:
            return self._compiled(list(values))
        # Copies, because NumPy code may write to its arguments.
        args = self._arguments.with_floats([np.array(one) for one in values], _own_copy)
        with on_the_cpu_with_x64(), warnings.catch_warnings(action="ignore"):
            return jax.tree.map(np.asarray, self._reference(*args))


def _own_copy(array: Any) -> Array:
    copy = np.array(array)
    return widen(copy) if dtype_of(copy).is_inexact else copy


def _inexact(leaf: Array) -> Array:
    return leaf.astype(np.complex128 if np.iscomplexobj(leaf) else np.float64, copy=False)


def _in_float64(function: Callable[..., Any], floats: list[Array], *more: Any) -> Callable[..., Any] | None:
    """`function` compiled with every float in it widened, or None if JAX cannot trace it."""
    # Code that holds float32 constants may accept only float32.
    for dtype in (np.float64, np.float32):
        shapes = [jax.ShapeDtypeStruct(one.shape, dtype) for one in floats]
        with suppress(Exception), on_the_cpu_with_x64(), warnings.catch_warnings(action="ignore"):
            program, result = jax.make_jaxpr(function, return_shape=True)(shapes, *more)
            return _compiled(program, jax.tree.structure(result), [*floats, *jax.tree.leaves(more)])
    return None


def _compiled(program: Any, tree: Any, examples: list[Array]) -> Callable[..., Any]:
    def wide(*leaves: Any) -> list[Any]:
        return [to_wide(jnp.asarray(one)) for one in Widening().program(program, leaves)]

    executable = jax.jit(wide).lower(*examples).compile()

    def call(*args: Any) -> Any:
        with on_the_cpu_with_x64():
            return tree.unflatten(map(np.asarray, executable(*map(np.asarray, jax.tree.leaves(args)))))

    return call
