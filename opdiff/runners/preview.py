"""A traced program with its dots and convolutions as a chip would compute them."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import mlir

from opdiff.ops.record import Function
from opdiff.runners.cutting import PRODUCTS, Cut, cut_of, cut_product


def _product(*operands: Any, equation: Any, cut: Cut | None) -> Any:
    left, right, *others = operands

    def product(x: Any, y: Any) -> Any:
        # A CPU refuses most dot algorithms, and the cut stands for them.
        return equation.primitive.bind(x, y, *others, **{**equation.params, "precision": None})

    return (cut_product(product, cut, left, right) if cut else product(left, right)).astype(
        equation.outvars[0].aval.dtype
    )


# It takes an equation's place as it is, so loops, branches and shards need no code of their own.
_product_p = Primitive("previewed_product")
_product_p.def_abstract_eval(lambda *_, equation, cut: equation.outvars[0].aval)
mlir.register_lowering(_product_p, mlir.lower_fun(_product, multiple_results=False))


def with_cut(equation: Any, cut: Cut | None) -> Any:
    """A dot or a convolution whose operands are cut so, or keep all of their bits."""
    return equation.replace(primitive=_product_p, params={"equation": equation, "cut": cut})


def rewritten(program: Any, chip: str) -> Any:
    """The program with each product as the chip computes it. This also takes any parameter of an equation."""
    if isinstance(program, tuple):
        parts = [rewritten(one, chip) for one in program]
        if all(new is old for new, old in zip(parts, program, strict=True)):
            return program
        return type(program)(*parts) if hasattr(program, "_fields") else tuple(parts)
    if not isinstance(program, Jaxpr | ClosedJaxpr):
        return program
    jaxpr: Any = program
    if isinstance(program, ClosedJaxpr) and ClosedJaxpr is not Jaxpr:
        return ClosedJaxpr(rewritten(jaxpr.jaxpr, chip), jaxpr.consts)

    def equation_for(one: Any) -> Any:
        if one.primitive.name in PRODUCTS:
            return with_cut(one, cut_of(one, chip))
        return one.replace(params={key: rewritten(value, chip) for key, value in one.params.items()})

    return jaxpr.replace(eqns=list(map(equation_for, jaxpr.eqns)))


def evaluated(program: Any, arguments: Sequence[Any]) -> list[Any]:
    """Under `jit`, with the constants as operands, so that no weight is compiled in."""
    run = jax.jit(lambda constants, given: jax.core.eval_jaxpr(program.jaxpr, constants, *given))
    return list(run(program.consts, arguments))


def previewed(function: Function, chip: str) -> Function:
    def on_chip(*operands: Any) -> Any:
        program = rewritten(jax.make_jaxpr(function)(*operands), chip)
        return jax.core.eval_jaxpr(program.jaxpr, program.consts, *operands)

    return on_chip
