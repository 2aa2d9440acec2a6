"""One-line constructors for elementwise ops."""

import inspect
from dataclasses import replace
from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import Array, Case, Domain, Values
from opdiff.cases.dtypes import FLOATS, INEXACT, WIDE_FLOATS
from opdiff.cases.values import REAL, Edges
from opdiff.judge import Rule, Truth
from opdiff.ops.complex_truth import ComplexFunction
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import BINARY, UNARY, Shapes

# Compilers rewrite an op whose operand is broadcast, such as x / c into x * (1 / c).
BROADCASTS = (
    Variant("scalar_rhs", shapes=Shapes(("67__scalar",)), quick=True),
    Variant("scalar_lhs", shapes=Shapes(("scalar__67",))),
    Variant("row_rhs", shapes=Shapes(("5x19__1x19",))),
)
ANY = Values()
WITH_COMPLEX = ("float32", "bfloat16", "complex64")
"""The main dtypes of an op that complex code leans on."""
_ODD_SHAPES = ("1", "2x1x3x2x5x3")
_KERNEL_DTYPES = (*WIDE_FLOATS, "float8_e4m3fn", "complex64", "int32", "uint8", "bool")


def secondary(variant: Variant, dtypes: tuple[str, ...]) -> Variant:
    """The variant in one dtype of each kind of kernel, so that it does not multiply with all of them."""
    return replace(variant, dtypes=tuple(name for name in dtypes if name in _KERNEL_DTYPES) or dtypes)


def pointwise(
    name: str,
    jax: Function | None,
    *,
    category: str,
    operands: Any,
    bounds: tuple[float, float] | None = None,
    on_complex: ComplexFunction | None = None,
    in_grid: bool = True,
    **fields: Any,
) -> Op:
    """`bounds` is the range of a real result. `on_complex` is the truth for complex dtypes.

    `in_grid` is False for an op that jax-op-diff does not have.
    """
    if bounds:
        fields["truth"] = _bounded(fields["truth"], bounds)
    if on_complex:
        exact = getattr(gmpy2, fields["exact"]) if isinstance(fields["exact"], str) else fields["exact"]
        fields["truth"] = _by_kind(fields["truth"], on_complex.truth)
        fields["exact"] = _by_kind(exact, on_complex.exact)
    defaults = {"rule": Rule.ELEMENTWISE, "dtypes": INEXACT if on_complex else FLOATS, "shapes": UNARY}
    op = Op(
        name=name, category=category, jax=jax, operands=operands, pointwise=True, **{**defaults, **fields}
    )
    op = _with_odd_shapes_apart(op) if op.shapes in (UNARY, BINARY) else op
    return op if in_grid else replace(op, shapes=replace(op.shapes, grid=()))


def _with_odd_shapes_apart(op: Op) -> Op:
    """Length 1 runs like a scalar, and high rank like a vector, so the main dtypes are enough for them."""
    first = op.variants[0]
    if first.dtypes or first.shapes:
        return op
    odd = replace(first, name="odd_shapes", dtypes=op.quick_dtypes, shapes=Shapes(_ODD_SHAPES), quick=False)
    shapes = replace(op.shapes, more=tuple(one for one in op.shapes.more if one not in _ODD_SHAPES))
    return replace(op, shapes=shapes, variants=(*op.variants, odd))


def unary(name: str, jax: Function | None, *, domain: Domain = REAL, edges: Edges = (), **fields: Any) -> Op:
    """A function that takes `accuracy=` gets a variant that asks for the highest."""
    op = pointwise(name, jax, operands=(Values(domain, edges),), **fields)
    if not jax or "variants" in fields or "accuracy" not in inspect.signature(jax).parameters:
        return op
    highest = Variant("highest", {"accuracy": "HIGHEST"}, WIDE_FLOATS, Shapes(UNARY.quick))
    others: dict[str, Any] = {
        key: _without_accuracy(function)
        for key in ("torch", "truth", "exact")
        if callable(function := getattr(op, key))
    }
    variants = (*op.variants, highest)
    return replace(op, jax=_with_accuracy(jax), variants=variants, monotonic=bool(op.monotonic), **others)


def binary(name: str, jax: Function | None, *, left: Values = ANY, right: Values = ANY, **fields: Any) -> Op:
    op = pointwise(name, jax, operands=(left, right), **{"shapes": BINARY, **fields})
    if "variants" in fields:
        return op
    return replace(op, variants=(*op.variants, *(secondary(one, op.dtypes) for one in BROADCASTS)))


def _call(function: Function, operands: tuple[Any, ...], case: Case, params: dict[str, Any]) -> Any:
    # The code object, because `inspect.signature` is too slow to run for each MPFR scalar.
    code = getattr(function, "__code__", None)
    wants_case = code and "case" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return function(*operands, **params, **({"case": case} if wants_case else {}))


def _bounded(function: Function, bounds: tuple[float, float]) -> Function:
    def truth(*operands: Array, case: Case, **params: Any) -> Truth:
        answer = _call(function, operands, case, params)
        # A bound such as pi may round outward, and the rounded bound is a fair result.
        low, high = case.dtype.round(np.array(bounds, float)).tolist()
        rounded = float(np.fmin(low, bounds[0])), float(np.fmax(high, bounds[1]))
        return replace(answer if isinstance(answer, Truth) else Truth(answer), bounds=rounded)

    return truth


def _by_kind(on_real: Function, on_complex: Function) -> Function:
    return lambda *operands, case, **params: _call(
        on_complex if case.dtype.is_complex else on_real, operands, case, params
    )


def _with_accuracy(function: Function) -> Function:
    return lambda x, accuracy=None: function(x, accuracy=accuracy and lax.AccuracyMode[accuracy])


def _without_accuracy(function: Function) -> Function:
    return lambda *operands, case, accuracy=None: _call(function, operands, case, {})
