"""A function that `jax.jit` cannot trace, since it looks at its values, as one that it can."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace


def recorded(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Callable[..., Any], Any]:
    """Call it once. Returns a function that binds the same primitives on other arrays, and the call's result.

    What the call took out of JAX, such as the outcome of an `if`, is a constant of that function.
    """
    arrays = list(map(jnp.asarray, arguments))
    with take_current_trace() as parent, set_current_trace(tape := _Tape(parent)):
        result = function(*arrays)

    def again(*others: Any) -> Any:
        values = dict(zip(map(id, arrays), others, strict=True))
        for primitive, operands, params, results, info in tape.steps:
            with source_info_util.user_context(info.traceback, name_stack=info.name_stack):
                outputs = primitive.bind(*(values.get(id(one), one) for one in operands), **params)
            pairs = zip(results, outputs, strict=True) if primitive.multiple_results else [(results, outputs)]
            values.update((id(old), new) for old, new in pairs)
        return jax.tree.map(lambda one: values.get(id(one), one), result)

    return again, result


class _Tape(jax.core.Trace):
    """It runs each primitive at once. Its steps keep their arrays alive, so that an array's id names it."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self._parent = parent
        self.steps: list[tuple[Any, ...]] = []

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        with set_current_trace(self._parent):
            results = primitive.bind(*operands, **params)
        self.steps.append((primitive, operands, params, results, source_info_util.current()))
        return results

    def process_custom_jvp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        """Only its values are followed. The last of the `rest` are its operands."""
        with set_current_trace(self):
            return function.call_wrapped(*rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def stage_value(self, value: Any) -> Any:
        return self._parent.stage_value(value)
