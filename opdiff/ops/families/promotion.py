"""The dtype that results from Python scalars and from mixed dtypes, with x64 on and off."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases import DTYPES, Array, Case, DType, Operand, Values
from opdiff.cases.dtypes import EVERY_DTYPE, SIGNED_FLOATS, Kind
from opdiff.cases.subset import SomeValues
from opdiff.judge import Rule, Truth
from opdiff.ops.pointwise import pointwise
from opdiff.ops.record import Op, Variant
from opdiff.ops.shapes import Shapes, one_array

# JAX's documented lattice: a sum has the least type that both operands reach. Python's own types are weak.
_PROMOTES_TO = {
    "bool": ("int",),
    "int": ("uint8", "int8"),
    "uint8": ("uint16", "int16"),
    "uint16": ("uint32", "int32"),
    "uint32": ("uint64", "int64"),
    "uint64": ("float",),
    "int8": ("int16",),
    "int16": ("int32",),
    "int32": ("int64",),
    "int64": ("float",),
    "float": ("complex", "float16", "bfloat16"),
    "bfloat16": ("float32",),
    "float16": ("float32",),
    "float32": ("float64", "complex64"),
    "float64": ("complex128",),
    "complex": ("complex64",),
    "complex64": ("complex128",),
    "complex128": (),
}
_JAX_DEFAULTS = {"int": "int64", "float": "float64", "complex": "complex128"}
_TORCH_DEFAULTS = {"int": "int64", "float": "float32", "complex": "complex64"}
_WITHOUT_X64 = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_STANDARD = tuple(name for name in _PROMOTES_TO if name in DTYPES)
# 0.1 fills every mantissa, so a scalar that passes through a narrower format shows.
_SCALARS = {"int": 3, "float": 0.1, "bool": True, "complex": 0.1 + 0.3j}
_ORDINARY = SomeValues()
_SHAPES = Shapes(("67",), accepts=one_array)


def _reach(name: str) -> set[str]:
    return {name}.union(*map(_reach, _PROMOTES_TO[name]))


def _join(left: str, right: str) -> str:
    """The formats of 8 bits or fewer that are outside the lattice absorb the scalars that they accept."""
    if left not in _PROMOTES_TO:
        return left
    common = _reach(left) & _reach(right)
    return next(name for name in common if _reach(name) == common)


def _canonical(name: str, x64: bool) -> str:
    name = _JAX_DEFAULTS.get(name, name)
    return name if x64 else _WITHOUT_X64.get(name, name)


def _sum(x: Array, y: Any, left: str, right: str, x64: bool) -> Truth:
    """With its default dtypes and nothing narrowed, PyTorch's rules give the join too."""
    joined = _join(left, right)
    # Without x64, an array is narrowed on its way into JAX, before it is promoted.
    entered = (name if x64 else _WITHOUT_X64.get(name, name) for name in (left, right))
    result = DTYPES[_canonical(_join(*entered), x64)]
    in_dispute = result.name != _TORCH_DEFAULTS.get(joined, joined)
    if result.is_inexact:
        # Either operand may be rounded to the result's format before the sum is.
        x, y = (np.asarray(one, np.clongdouble if result.is_complex else np.longdouble) for one in (x, y))
        value = (x + y).astype(complex if result.is_complex else float)
        scale = (np.abs(x) + np.abs(y)).astype(float)
        return Truth(value, scale=scale, dtype=result.name, any_dtype=in_dispute)
    value = x | y if result.kind is Kind.BOOL else x.astype(np.int64) + np.asarray(y).astype(np.int64)
    return Truth(value, dtype=result.name, any_dtype=in_dispute, rule=Rule.EXACT)


def _variant(name: str, x64: bool, params: dict[str, Any], **fields: Any) -> Variant:
    config = {"jax_enable_x64": x64}
    return Variant(f"{name}_x64" if x64 else name, {**params, "x64": x64}, jax_config=config, **fields)


def _accepts(dtype: DType, scalar: str) -> bool:
    if dtype.name in _STANDARD:
        return True
    return scalar != "complex" if dtype.name in SIGNED_FLOATS else dtype.is_integer and scalar == "int"


def _with_scalar(scalar: str, x64: bool) -> Variant:
    dtypes = tuple(name for name in EVERY_DTYPE if _accepts(DTYPES[name], scalar))
    return _variant(scalar, x64, {"scalar": scalar}, dtypes=dtypes, quick=not x64 or scalar == "float")


def _with_dtype(other: str, x64: bool) -> Variant:
    """Each pair comes once, under the later of its two dtypes."""
    earlier = _STANDARD[: _STANDARD.index(other)]
    quick = other in (("complex64",) if x64 else ("float16", "int64"))
    return _variant(f"with_{other}", x64, {"other": other}, dtypes=earlier, quick=quick)


@jax.jit
def _received(value: Any) -> tuple[Any, bool]:
    return value, jax.typeof(value).weak_type


def _through_jit(x: Array, by: str, x64: bool) -> tuple[Any, ...]:
    scalar = x.item()
    with np.errstate(over="ignore"):
        staged = _received(scalar) if by == "position" else _received(value=scalar)
        direct = jnp.asarray(scalar)
    return *staged, direct, direct.weak_type


def _as_array(x: Array, by: str, x64: bool, case: Case) -> tuple[Any, ...]:
    """Both ways in give the nearest value of the default dtype, weakly typed unless it is a bool."""
    value = Truth(x, dtype=_canonical(case.dtype_name, x64), rule=Rule.ROUNDED)
    return (value, np.array(case.dtype.kind is not Kind.BOOL)) * 2


def _passed_by(by: str, x64: bool) -> Variant:
    # Without x64, JAX refuses a Python int that int32 cannot hold.
    dtypes = ("float64", "int64" if x64 else "int32", "complex128", "bool")
    return _variant(by, x64, {"by": by}, dtypes=dtypes, quick=True)


OPS = (
    pointwise(
        "promote_scalar",
        lambda x, scalar, x64: x + _SCALARS[scalar],
        category="promotion",
        torch=lambda torch, x, scalar, x64: x + _SCALARS[scalar],
        truth=lambda x, scalar, x64, case: _sum(x, _SCALARS[scalar], case.dtype_name, scalar, x64),
        rule=Rule.COMPOSITE,
        operands=(_ORDINARY,),
        dtypes=tuple(name for name in EVERY_DTYPE if _accepts(DTYPES[name], "int")),
        main_dtypes=("float32", "bfloat16", "float64", "int32", "bool"),
        shapes=_SHAPES,
        variants=tuple(_with_scalar(scalar, x64) for x64 in (False, True) for scalar in _SCALARS),
        notes="an array plus a Python scalar",
    ),
    pointwise(
        "promote_mixed",
        lambda x, y, other, x64: x + y,
        category="promotion",
        torch=lambda torch, x, y, other, x64: x + y,
        truth=lambda x, y, other, x64, case: _sum(x, y, case.dtype_name, other, x64),
        rule=Rule.COMPOSITE,
        operands=lambda case, other, x64: [
            Operand(case.dims[0], dtype, _ORDINARY) for dtype in (case.dtype, DTYPES[other])
        ],
        dtypes=_STANDARD[:-1],
        main_dtypes=("bfloat16", "float64", "int64", "uint8"),
        shapes=_SHAPES,
        variants=tuple(
            _with_dtype(other, x64)
            for x64 in (False, True)
            for other in dict.fromkeys(("float32", *_STANDARD[1:]))
        ),
        notes="the sum of arrays of two dtypes",
    ),
    Op(
        name="jit_scalar",
        category="promotion",
        jax=_through_jit,
        torch=None,
        truth=_as_array,
        rule=Rule.EXACT,
        operands=(Values(),),
        dtypes=("float64", "int64", "int32", "complex128", "bool"),
        main_dtypes=("float64", "int64", "int32", "complex128", "bool"),
        shapes=Shapes(("scalar",)),
        variants=tuple(_passed_by(by, x64) for x64 in (False, True) for by in ("position", "keyword")),
        stages_itself=True,
        notes="a Python scalar and whether it is weakly typed: as jit receives it, then from jnp.asarray",
    ),
)
