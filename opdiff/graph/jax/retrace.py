"""Tracing a program again with some of its equations replaced. The others keep their source lines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from opdiff.graph.jax import jaxprs


@dataclass
class Ref:
    """Stands for a reference, whose content becomes an ordinary value."""

    content: Any


class Retrace:
    """A subclass overrides `equation`. Calls, branches and loops are built anew around what that gives."""

    def run(self, program: Any, arguments: Sequence[Any]) -> list[Any]:
        return jaxprs.evaluate(program, arguments, self._at_its_line, jaxprs.as_array)

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if (inner := jaxprs.called(equation)) is not None:
            return self._call(equation, inner, operands)
        if name == "custom_linear_solve":
            return self.run(*jaxprs.solver(equation, operands))
        if name in ("cond", "scan", "while"):
            control = {"cond": self._cond, "scan": self._scan, "while": self._while}[name]
            refs = [one for one in operands if isinstance(one, Ref)]
            return _after(refs, *control(equation, operands, refs))
        if any(isinstance(one, Ref) for one in operands):
            raise NotImplementedError(f"{name} works on a reference")
        # Not under the equation's own context, which may name a mesh that is gone.
        params = {key: None if key.endswith("sharding") else one for key, one in equation.params.items()}
        outputs = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
        return list(outputs) if equation.primitive.multiple_results else [outputs]

    def _at_its_line(self, equation: Any, operands: list[Any]) -> list[Any]:
        info = equation.source_info
        with source_info_util.user_context(info.traceback, name_stack=info.name_stack):
            return self.equation(equation, operands)

    def _call(self, equation: Any, inner: Any, operands: list[Any]) -> list[Any]:
        """It stays a call, since the equations in it do not know the line that called them."""
        if any(isinstance(one, Ref) for one in operands):
            return self.run(inner, operands)

        def call(*arguments: Any) -> list[Any]:
            return self.run(inner, arguments)

        call.__name__ = str(equation.params.get("name", "call"))
        return list(jax.jit(call)(*operands))

    def _with(self, refs: list[Ref], program: Any, arguments: Sequence[Any], contents: Any) -> Any:
        """Run it on references with these contents. It returns their contents afterwards, and the outputs."""
        outputs = self.run(program, _after(refs, contents, arguments))
        return _contents(refs), outputs

    def _cond(self, equation: Any, operands: list[Any], refs: list[Ref]) -> Any:
        branches = [partial(self._with, refs, one, operands[1:]) for one in equation.params["branches"]]
        before = _contents(refs)
        return lax.switch(operands[0], branches, before)

    def _scan(self, equation: Any, operands: list[Any], refs: list[Ref]) -> Any:
        (fixed, carried), params = jaxprs.scan_counts(equation), equation.params

        def body(carry: Any, rows: Any) -> Any:
            arguments = [*operands[:fixed], *carry[1], *rows]
            contents, outputs = self._with(refs, params["jaxpr"], arguments, carry[0])
            return (contents, outputs[:carried]), outputs[carried:]

        start, rows = (_contents(refs), operands[fixed : fixed + carried]), operands[fixed + carried :]
        (contents, carry), stacked = lax.scan(body, start, rows, params["length"], params["reverse"])
        return contents, [*carry, *stacked]

    def _while(self, equation: Any, operands: list[Any], refs: list[Ref]) -> Any:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: self._with(refs, params["cond_jaxpr"], [*operands[:first], *carry[1]], carry[0])[1][
                0
            ],
            lambda carry: self._with(
                refs, params["body_jaxpr"], [*operands[first:second], *carry[1]], carry[0]
            ),
            (_contents(refs), operands[second:]),
        )


def _contents(refs: Sequence[Ref]) -> list[Any]:
    return [ref.content for ref in refs]


def _after(refs: Sequence[Ref], contents: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`values`, once the references have these contents."""
    for ref, content in zip(refs, contents, strict=True):
        ref.content = content
    return list(values)


def traced(function: Callable[..., Any], names: Sequence[Any]) -> Any:
    """The jaxpr of a function whose arguments have the types of these variables."""
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype) for one in names))
