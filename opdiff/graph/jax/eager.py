"""A function that `jax.jit` cannot trace, since it looks at its values, as one that it can."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace

from opdiff.graph.jax import jaxprs
from opdiff.graph.program import is_computed


class EagerCall:
    """One call of a function. What it took out of JAX, such as the outcome of an `if`, stays as it was."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._arguments = list(map(jnp.asarray, arguments))
        with take_current_trace() as parent, set_current_trace(tape := _Tape(parent)):
            self.result = function(*self._arguments)
        self._steps = tape.steps
        made = [one for step in self._steps for one in step.results]
        self._returned = jax.tree.map(partial(_array_behind, made), self.result)
        operands = [one for step in self._steps for one in step.operands]
        read = set(map(id, [*operands, *jax.tree.leaves(self._returned)]))
        ends = (step.results for step in self._steps if read.isdisjoint(map(id, step.results)))
        self.taken_out = [one for results in ends for one in results if isinstance(one, jax.Array)]
        """The arrays that no later op reads. So Python did, if anything."""
        self.scalars = {float(one) for one in operands if isinstance(one, float)}
        is_any = any(map(jaxprs.is_inexact, self.taken_out))
        items = {one.item() for one in made if jaxprs.is_inexact(one) and one.size == 1}
        self.from_arrays = {one for one in self.scalars if is_computed(one) and (is_any or one in items)}
        """The Python numbers that may have been computed from its arrays."""

    def again(self, with_taken_out: bool, *arguments: Any) -> tuple[Any, list[Any]]:
        """Bind the same primitives on other arrays. It returns the result, and what was taken out."""
        values = dict(zip(map(id, self._arguments), arguments, strict=True))
        for primitive, operands, params, results, info in self._steps:
            with source_info_util.user_context(info.traceback, name_stack=info.name_stack):
                outputs = primitive.bind(*(values.get(id(one), one) for one in operands), **params)
            values.update(
                zip(map(id, results), outputs if primitive.multiple_results else [outputs], strict=True)
            )
        return jax.tree.map(
            lambda one: values.get(id(one), one), (self._returned, self.taken_out * with_taken_out)
        )


def _array_behind(made: Sequence[Any], leaf: Any) -> Any:
    """For a Python or NumPy value that the function returns, the latest array with its numbers."""
    if not isinstance(leaf, float | np.ndarray | np.generic):
        return leaf
    same = (one for one in reversed(made) if not jaxprs.is_key(one) and np.array_equal(one, leaf))
    return next(same, leaf)


class _Step(NamedTuple):
    primitive: Any
    operands: Sequence[Any]
    params: dict[str, Any]
    results: Sequence[Any]
    source_info: Any


class _Tape(jax.core.Trace):
    """It runs each primitive at once. Its steps keep their arrays alive, so that an array's id names it."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self._parent = parent
        self.steps: list[_Step] = []

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        with set_current_trace(self._parent):
            results = primitive.bind(*operands, **params)
        many = results if primitive.multiple_results else [results]
        self.steps.append(_Step(primitive, operands, params, many, source_info_util.current()))
        return results

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        """Only its values are followed. The last of the `rest` are its operands."""
        with set_current_trace(self):
            return function.call_wrapped(*rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("in a function that only runs eagerly, put each shard_map under jax.jit")

    def stage_value(self, value: Any) -> Any:
        return self._parent.stage_value(value)
