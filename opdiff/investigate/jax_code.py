"""An op as the source of a function `f`, in the forms that a reader would like best first."""

import enum
import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import lax

from opdiff.cases import Array
from opdiff.investigate.literals import array_code, bytes_code, dtype_code
from opdiff.model import jaxprs
from opdiff.ops.record import Function
from opdiff.runners.jax_export import export_or_reason
from opdiff.runners.program import Program

_MODULES = {"lax": lax, "lax.linalg": lax.linalg, "jax.nn": jax.nn, "jnp": jax.numpy}
_MOST_EQUATIONS = 24


def parameters(count: int) -> str:
    return ", ".join(f"x{at}" for at in range(count))


def public_call(program: Program, count: int) -> Iterator[list[str]]:
    function, keywords = program.as_written()
    name = getattr(function, "__name__", "")
    for path, module in _MODULES.items():
        if getattr(module, name, None) is function:
            params = [f"{key}={value!r}" for key, value in keywords.items()]
            yield [
                f"def f({parameters(count)}):",
                f"    return {path}.{name}({', '.join([parameters(count), *params])})",
            ]
            return


def traced_calls(function: Function, operands: Sequence[Array]) -> Iterator[list[str]]:
    for through_lax in (True, False):
        with suppress(NotImplementedError):
            yield _Transcript(through_lax).of(function, operands)


def exported_call(function: Function, operands: Sequence[Array]) -> Iterator[list[str]]:
    array, _ = export_or_reason(function, operands)
    if array is not None:
        artifact = array.tobytes()
        lines = [
            "# The op as an export. print(exported.mlir_module()) shows its StableHLO.",
            f"exported = jax.export.deserialize(bytearray({bytes_code(artifact)}))",
        ]
        if (devices := jax.export.deserialize(bytearray(artifact)).nr_devices) == 1:
            yield [*lines, "f = exported.call"]
        else:
            mesh = f'mesh = jax.sharding.Mesh(np.array(jax.devices()[:{devices}]), "devices")'
            yield [*lines, mesh, "f = jax.jit(exported.call, in_shardings=jax.NamedSharding(mesh, jax.P()))"]


class _Transcript:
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
        for path, module in _MODULES.items():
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
