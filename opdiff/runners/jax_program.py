"""A case as a JAX function, and the options under which it is traced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.ops.record import Function, Op
from opdiff.ops.transforms.calculus import Calculus
from opdiff.ops.transforms.transformed import Transformed, rows_per_call


class _JaxCalculus(Calculus):
    def jvp(self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return list(jax.jvp(function, list(primals), list(tangents))[1])

    def vjp(self, function: Function, primals: Sequence[Any], seed: Callable[[Any], Any]) -> list[Any]:
        outputs, pull_back = jax.vjp(function, *primals)
        return list(pull_back([seed(output) for output in outputs]))

    def ones_like(self, like: Any) -> Any:
        return jnp.ones_like(like)

    def take(self, weights: Any, index: Array, like: Any) -> Any:
        return weights[..., index].astype(like.dtype)

    def inexact_leaves(self, outputs: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(outputs) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def undifferentiated(op: Op, case: Case) -> Function:
    if op.jax is None:
        raise NotImplementedError(f"JAX {jax.__version__} has no {op.name}")
    function = op.bind(op.jax, case)
    return jax.vmap(function) if rows_per_call(op) else function


def program(op: Op, case: Case) -> Function:
    function = undifferentiated(op, case)
    return op.differentiated(_JaxCalculus(), function, case) if isinstance(op, Transformed) else function


def require_traceable(op: Op) -> None:
    if op.stages_itself:
        raise NotImplementedError(f"{op.name} calls jax.jit itself, so it only takes path=jit")


def placeholders(op: Op, case: Case) -> list[Array]:
    """Arrays with the shapes and dtypes of one call's operands, which take no memory."""
    rows = (rows_per_call(op),) if rows_per_call(op) else ()
    return [np.broadcast_to(np.zeros((), one.dtype.numpy), rows + one.dims) for one in op.operands_of(case)]


def needs_x64(op: Op, case: Case) -> bool:
    return any(dtype.real.bits == 64 for dtype in (case.dtype, *(one.dtype for one in op.operands_of(case))))


def options_of(op: Op, case: Case) -> dict[str, Any]:
    return {"jax_enable_x64": needs_x64(op, case), **op.variant(case.variant).jax_config}


@contextmanager
def configured(options: Mapping[str, Any]) -> Iterator[None]:
    before = {name: getattr(jax.config, name) for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
