"""A function's equations as Python source that calls `lax`."""

import enum
import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import lax

from opdiff.cases import Array
from opdiff.graph.jax import jaxprs
from opdiff.ops.record import Function
from opdiff.runners.literals import array_code, dtype_code

MODULES = {"lax": lax, "lax.linalg": lax.linalg, "jax.nn": jax.nn, "jnp": jax.numpy}
_MOST_EQUATIONS = 24


def parameters(count: int) -> str:
    return ", ".join(f"x{at}" for at in range(count))


class Transcript:
    """It raises NotImplementedError for a function that is too long, or that has no such form."""

    def __init__(self, through_lax: bool) -> None:
        self._through_lax = through_lax
        self._lines: list[str] = []

    def of(self, function: Function, operands: Sequence[Array]) -> list[str]:
        results = self._run(jax.make_jaxpr(function)(*operands), [f"x{at}" for at in range(len(operands))])
        last = f"{', '.join(results)} = "
        if self._lines and self._lines[-1].startswith(last):
            results = [self._lines.pop().removeprefix(last)]
        return [
            f"def f({parameters(len(operands))}):",
            *(f"    {line}" for line in (*self._lines, f"return {', '.join(results)}")),
        ]

    def _run(self, program: Any, arguments: Sequence[str]) -> list[str]:
        return jaxprs.evaluate(
            program, arguments, self._step, lambda value, aval: array_code(jaxprs.as_array(value, aval))
        )

    def _step(self, equation: Any, operands: list[str]) -> list[str]:
        if (inner := jaxprs.called(equation)) is not None:
            return self._run(inner, operands)
        if len(self._lines) >= _MOST_EQUATIONS or not re.fullmatch(r"[\w-]+", equation.primitive.name):
            raise NotImplementedError
        names = [f"v{len(self._lines)}" + (f"_{at}" if at else "") for at in range(len(equation.outvars))]
        call, many = self._call(equation, operands)
        self._lines.append(f"{', '.join(names)}{',' if many and len(names) == 1 else ''} = {call}")
        return names

    def _call(self, equation: Any, operands: list[str]) -> tuple[str, bool]:
        name = {"add_any": "add"}.get(equation.primitive.name, equation.primitive.name.replace("-", "_"))
        given = {
            key: value for key, value in equation.params.items() if value is not None and key != "weak_type"
        }
        if self._through_lax and not equation.primitive.multiple_results:
            with suppress(AttributeError, TypeError):
                inspect.signature(getattr(lax, name)).bind(*operands, **given)
                return f"lax.{name}({_arguments(operands, given)})", False
        for path, module in MODULES.items():
            if hasattr(module, f"{name}_p"):
                return (
                    f"{path}.{name}_p.bind({_arguments(operands, equation.params)})",
                    equation.primitive.multiple_results,
                )
        raise NotImplementedError


def _arguments(operands: Sequence[str], params: dict[str, Any]) -> str:
    return ", ".join([*operands, *(f"{key}={_code(value)}" for key, value in params.items())])


def _code(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, np.dtype):
        return f"np.dtype({dtype_code(value)})"
    if isinstance(value, enum.Enum) and hasattr(lax, kind):
        return f"lax.{kind}.{value.name}"
    if isinstance(value, tuple):
        items = "".join(f"{_code(item)}, " for item in value).removesuffix(" " if len(value) == 1 else ", ")
        return f"lax.{kind}({items})" if hasattr(lax, kind) else f"({items})"
    if isinstance(value, bool | int | float | str | np.integer | None):
        return repr(value)
    raise NotImplementedError
