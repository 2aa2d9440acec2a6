"""The reference, in float64 on the CPU."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, widen
from opdiff.checks.kernel_test.arguments import Arguments
from opdiff.checks.kernel_test.kernel import pulled_back
from opdiff.errors import first_line
from opdiff.graph.jax.wide import Widening, on_the_cpu_with_x64, to_wide


class Reference:
    """One that JAX can trace has its casts and constants widened. Any other is called with NumPy arrays."""

    def __init__(self, reference: Callable[..., Any], arguments: Arguments) -> None:
        self._reference, self._arguments = reference, arguments
        self._compiled = _in_float64(self._traced, arguments.examples)
        try:
            self.example = self._call(arguments.examples)
        except Exception as error:
            raise ValueError(
                f"the reference raised on the example, in float64: {first_line(error)}"
            ) from error
        self._leaves = jax.tree.leaves(self.example)
        for leaf in self._leaves:
            if leaf.dtype.name not in DTYPES and leaf.dtype.kind not in "fc":
                raise ValueError(f"the reference returned {leaf.dtype} values. It must return numbers.")
            if leaf.dtype.name in DTYPES and dtype_of(leaf).is_inexact and dtype_of(leaf).real.bits < 64:
                raise ValueError(
                    f"the reference returned {leaf.dtype} for float64 arguments, which is too coarse to be "
                    "the truth. Take its casts out, or write it with jax.numpy."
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
        if not self._compiled:
            return asked
        pairs = zip(self._arguments.examples, given, strict=True)
        shapes = [jax.ShapeDtypeStruct(one.shape, dtype.numpy) for one, dtype in pairs]
        try:
            with on_the_cpu_with_x64(), warnings.catch_warnings(action="ignore"):
                own = map(dtype_of, jax.tree.leaves(jax.eval_shape(self._traced, shapes)))
        except (TypeError, ValueError, NotImplementedError):  # It does not take these dtypes.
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

    @cached_property
    def _vjp(self) -> Callable[..., Any] | None:
        # Differentiated before it is widened, which would drop its own derivative rules.
        return self._compiled and _in_float64(
            lambda floats, cotangents: pulled_back(self._traced, floats, cotangents),
            self._arguments.examples,
            [_inexact(leaf) for leaf in self._leaves],
        )

    def _traced(self, floats: Sequence[Any]) -> Any:
        return self._reference(*self._arguments.with_floats(floats, jnp.asarray))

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
