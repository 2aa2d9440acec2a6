"""What a runner runs: a catalogue op in one case, or any other JAX function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases import NO_TRANSFORM, Array, Case, Factors, Items, Terms, Values
from opdiff.errors import Unchecked
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.layouts import laid_out
from opdiff.ops.record import Function, Op
from opdiff.ops.transforms.calculus import Calculus, Derivative
from opdiff.ops.transforms.transformed import Transformed, rows_per_call, transformed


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


class Runnable(ABC):
    key: tuple[str, ...]
    """Programs with the same key share one compilation."""
    options: Mapping[str, Any]
    """JAX's options while it is traced and run."""
    pointwise = False
    resizable = False
    """Its operands stay valid when they are sliced, as a definite matrix would not."""
    rows_per_call = 0
    """Under `vmap`, how many draws one call takes."""
    derivative: Derivative | None = None
    is_observed = False
    """Its outputs are not unique, so something else is judged, such as their residual."""
    stages_itself = False
    cacheable_by_key = False
    """Its code follows from its key, opdiff's source and JAX's version. A plugin's does not."""
    takes_accuracy = False
    """It has a parameter `accuracy` that it does not use yet."""

    @abstractmethod
    def undifferentiated(self) -> Function: ...

    @abstractmethod
    def placeholders(self) -> Sequence[Array]:
        """Arrays with the shapes and dtypes of one call's operands."""

    @abstractmethod
    def amended(self, name: str, function: Function, options: Mapping[str, Any]) -> "Runnable | None":
        """A copy that calls `function`, under the same transform and with more options."""

    @property
    def plain(self) -> "Runnable":
        """Itself before any transform."""
        return self

    def function(self) -> Function:
        return self.differentiated(_JaxCalculus(), self.undifferentiated())

    def differentiated(self, calculus: Calculus, function: Function) -> Function:
        return function

    def twin(self, torch: Any) -> Function:
        raise Unchecked(f"PyTorch has no twin of {self.key[0]}")

    def with_twin(self, name: str, change: Callable[[Any, Function], Function]) -> "Runnable":
        """A copy whose twin is `change(torch, twin)`."""
        other = copy(self)
        other.key = (*self.key, name)
        other.twin = lambda torch: change(torch, self.twin(torch))  # type: ignore[method-assign]
        return other

    def as_written(self) -> tuple[Function | None, Mapping[str, Any]]:
        """The function that it calls and the keywords of that call, for a script."""
        return None, {}

    def require_traceable(self) -> None:
        if self.stages_itself:
            raise NotImplementedError(f"{self.key[0]} calls jax.jit itself, so it only takes path=jit")


@dataclass(eq=False)
class FunctionProgram(Runnable):
    key: tuple[str, ...]
    jax: Function
    operands: Sequence[Array]
    options: Mapping[str, Any]
    pointwise: bool = False
    resizable: bool = False
    torch: Callable[[], Function] | None = None
    """It loads the function for PyTorch."""

    def twin(self, torch: Any) -> Function:
        return self.torch() if self.torch else super().twin(torch)

    def undifferentiated(self) -> Function:
        return self.jax

    def placeholders(self) -> Sequence[Array]:
        return self.operands

    def amended(self, name: str, function: Function, options: Mapping[str, Any]) -> Runnable:
        return replace(self, key=(*self.key, name), jax=function, options={**self.options, **options})

    def as_written(self) -> tuple[Function | None, Mapping[str, Any]]:
        return self.jax, {}


class OpProgram(Runnable):
    def __init__(self, op: Op, case: Case) -> None:
        self._op, self._case, self._variant = op, case, op.variant(case.variant)
        self._plain_op = op.plain if isinstance(op, Transformed) else op
        self.derivative = op.derivative if isinstance(op, Transformed) else None
        self.key, self.pointwise, self.rows_per_call = case.program, op.pointwise, rows_per_call(op)
        self.stages_itself, self.is_observed = op.stages_itself, op.observe is not None
        self.cacheable_by_key = BUILT_IN.get(op.name) is self._plain_op and "dev" not in jax.__version__
        variants = self._plain_op.variants
        self.takes_accuracy = not self._variant.params and any("accuracy" in one.params for one in variants)

    @cached_property
    def options(self) -> Mapping[str, Any]:  # type: ignore[override]
        dtypes = self._case.dtype, *(one.dtype for one in self._op.operands_of(self._case))
        return {"jax_enable_x64": any(one.real.bits == 64 for one in dtypes), **self._variant.jax_config}

    @cached_property
    def resizable(self) -> bool:  # type: ignore[override]
        sources = (operand.source for operand in self._op.operands_of(self._case))
        # A library's call may name sizes, or mean something else for fewer elements.
        is_fixed = self._op.prepare or (self._op.in_library and not self._op.pointwise)
        return not is_fixed and all(isinstance(one, Values | Items | Terms | Factors) for one in sources)

    @property
    def plain(self) -> Runnable:
        return OpProgram(self._plain_op, replace(self._case, transform=NO_TRANSFORM))

    def undifferentiated(self) -> Function:
        if self._op.jax is None:
            raise NotImplementedError(f"JAX {jax.__version__} has no {self._op.name}")
        function = self._op.bind(self._op.jax, self._case)
        return jax.vmap(function) if self.rows_per_call else function

    def differentiated(self, calculus: Calculus, function: Function) -> Function:
        op = self._op
        return op.differentiated(calculus, function, self._case) if isinstance(op, Transformed) else function

    def placeholders(self) -> Sequence[Array]:
        rows = (self.rows_per_call,) if self.rows_per_call else ()
        operands = self._op.operands_of(self._case)
        return [np.broadcast_to(np.zeros((), one.dtype.numpy), rows + one.dims) for one in operands]

    def amended(self, name: str, function: Function, options: Mapping[str, Any]) -> Runnable | None:
        variant = self._plain_op.variant(self._case.variant)
        variant = replace(
            variant, name=f"{variant.name}_{name}", jax_config={**variant.jax_config, **options}
        )
        plain = replace(self._plain_op, jax=lambda *operands, **_: function(*operands), variants=(variant,))
        op = transformed(plain, self._case.transform)
        return OpProgram(op, replace(self._case, variant=variant.name)) if op else None

    def twin(self, torch: Any) -> Function:
        if (twin := self._op.torch) is None:
            return super().twin(torch)
        call = (
            attrgetter(twin)(torch)
            if isinstance(twin, str)
            else partial(self._op.bind(twin, self._case), torch)
        )
        return laid_out(call, self._variant.layout, torch) if self._variant.layout else call

    def as_written(self) -> tuple[Function | None, Mapping[str, Any]]:
        return self._op.jax, self._variant.params


def _option(name: str) -> Any:
    """JAX's flags are no attributes of its config. `config.values` has all, but is built anew each time."""
    return getattr(jax.config, name) if hasattr(jax.config, name) else jax.config.read(name)


@contextmanager
def configured(options: Mapping[str, Any]) -> Iterator[None]:
    before = {name: _option(name) for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
