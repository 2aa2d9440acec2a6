"""One-line constructors for elementwise ops."""

import inspect
from typing import Any

from jax import lax

from opdiff.cases.dtypes import FLOATS
from opdiff.cases.values import REAL, Domain, Edges, Values
from opdiff.judge.truth import Rule
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import BINARY, UNARY, Shapes

# Compilers rewrite an op whose operand is broadcast, such as x / c into x * (1 / c).
BROADCASTS = (
    Variant("scalar_rhs", shapes=Shapes(("67__scalar",)), quick=True),
    Variant("scalar_lhs", shapes=Shapes(("scalar__67",))),
    Variant("row_rhs", shapes=Shapes(("5x19__1x19",))),
)
ANY = Values()
_ACCURACY_DTYPES = ("float64", "float32", "float16", "bfloat16")


def pointwise(name: str, jax: Function | None, *, category: str, operands: Any, **fields: Any) -> Op:
    defaults = {"rule": Rule.ELEMENTWISE, "dtypes": FLOATS, "shapes": UNARY}
    return Op(
        name=name, category=category, jax=jax, operands=operands, pointwise=True, **{**defaults, **fields}
    )


def unary(name: str, jax: Function | None, *, domain: Domain = REAL, edges: Edges = (), **fields: Any) -> Op:
    """A function that takes `accuracy=` gets a variant that asks for the highest."""
    if jax and "variants" not in fields and "accuracy" in inspect.signature(jax).parameters:
        highest = Variant("highest", {"accuracy": "HIGHEST"}, _ACCURACY_DTYPES, Shapes(UNARY.quick))
        fields |= {
            key: _without_accuracy(fields[key])
            for key in ("torch", "truth", "exact")
            if callable(fields.get(key))
        }
        jax, fields["variants"] = _with_accuracy(jax), (Variant(), highest)
    return pointwise(name, jax, operands=(Values(domain, edges),), **fields)


def binary(name: str, jax: Function | None, *, left: Values = ANY, right: Values = ANY, **fields: Any) -> Op:
    defaults = {"shapes": BINARY, "variants": (Variant(), *BROADCASTS)}
    return pointwise(name, jax, operands=(left, right), **{**defaults, **fields})


def _with_accuracy(function: Function) -> Function:
    return lambda x, accuracy=None: function(x, accuracy=accuracy and lax.AccuracyMode[accuracy])


def _without_accuracy(function: Function) -> Function:
    wants_case = inspect.isfunction(function) and "case" in inspect.signature(function).parameters
    return lambda *operands, case, accuracy=None: function(
        *operands, **({"case": case} if wants_case else {})
    )
