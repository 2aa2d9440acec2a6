"""Dot, outer and tensor products, and traces, of jax.numpy and jax.numpy.linalg."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, Items, Terms
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

_PAIR, _TRIPLE = (Terms(degree=2),) * 2, (Terms(degree=3),) * 3
_LAYOUTS = ("transposed", "strided")
_MATRICES, _TENSORS = ("3x5__5x4", "9x131__131x17"), "2x3x2__3x2x3"
_FLOAT32 = ("float32",)
# Whether an infinity in a chain of products ends as NaN depends on the grouping, which is left open.
_FINITE = ("uniform", "wide", "structured")


def _summed(product: Function, *arguments: Any, **options: Any) -> Truth:
    """The same product of the operands' sizes gives its scale, and that of ones counts its terms."""

    def of(change: Callable[[Array], Array]) -> Array:
        changed = (change(one) if isinstance(one, np.ndarray) else one for one in arguments)
        return np.asarray(product(*changed, **options))

    return Truth(of(np.asarray), of(magnitudes), of(np.ones_like), rule=Rule.SUM)


def _product(name: str, torch: str | None, *shapes: str, truth: Function | None = None, **fields: Any) -> Op:
    """Those of jax.numpy.linalg only check their arguments and pass them on, so one dtype is enough."""
    start, _, last = name.rpartition(".")
    defaults = {"operands": _PAIR} if start == "jnp" else {"operands": _PAIR, "dtypes": _FLOAT32}
    summed = partial(_summed, truth or getattr(np if start == "jnp" else np.linalg, last))
    return function(name, torch, truth=summed, shapes=shapes, **{**defaults, **fields})


def _cross(a: Array, b: Array, axis: int = -1) -> Truth:
    a1, a2, b1, b2 = (np.roll(one, -by, axis) for one in (a, b) for by in (1, 2))
    return Truth(a1 * b2 - a2 * b1, magnitudes(a1 * b2) + magnitudes(a2 * b1), 2, rule=Rule.SUM)


def _quietly(f: Function, *tensors: Any) -> Any:
    """PyTorch warns that it means to change this default."""
    with warnings.catch_warnings(action="ignore"):
        return f(*tensors)


_FIRST_AXIS = Meaning(
    "JAX takes the vectors along the last axis, and PyTorch along the first axis of length 3",
    "axis=0",
    Call(torch=_quietly, shapes=("3x3",)),
    Call(lambda f, a, b: f(a, b, axis=0)),
)
OPS = (
    _product(
        "jnp.dot",
        "dot",
        *_MATRICES,
        # PyTorch's takes only vectors.
        call=Call(torch=lambda _, a, b: a @ b),
        calls={"vectors": Call(shapes=("1031",))},
        layouts=_LAYOUTS,
    ),
    # A bare truth, so that the large case is held to a pairwise sum.
    function("jnp.vdot", "vdot", operands=_PAIR, shapes=("19",), layouts=("strided",), large=str(2**24)),
    _product("jnp.inner", "inner", "3x5__4x5"),
    _product("jnp.outer", "outer", "7__9"),
    _product("jnp.matmul", "matmul", "2x3x4__4x3", "2x9x131__2x131x17", layouts=_LAYOUTS),
    _product("jnp.matvec", "mv", "4x7__7"),
    _product("jnp.vecmat", None, "7__7x4"),
    _product("jnp.vecdot", "linalg.vecdot", "2x7"),
    _product("jnp.tensordot", "tensordot", _TENSORS),
    _product(
        "jnp.einsum",
        "einsum",
        "2x3x3__2x2x3",
        call=lambda f, a, b: f("bqd,bkd->bqk", a, b),
        calls={"diagonal": lambda f, a, b: f("bii,bki->ik", a, b)},
    ),
    _product("jnp.kron", "kron", "2x3__3x4"),
    function(
        "jnp.cross",
        "cross",
        Call(torch=lambda f, a, b: f(a, b, -1)),
        truth=_cross,
        operands=_PAIR,
        shapes=("5x3",),
        meanings=[_FIRST_AXIS],
    ),
    _product("jnp.trace", "trace", "5x5", operands=(Terms(),)),
    _product("jnp.linalg.matmul", "linalg.matmul", _MATRICES[0]),
    _product("jnp.linalg.outer", None, "7__9"),
    _product("jnp.linalg.vecdot", None, "2x7"),
    _product("jnp.linalg.tensordot", None, _TENSORS),
    _product("jnp.linalg.trace", None, "2x4x4", operands=(Terms(),)),
    function(
        "jnp.linalg.cross", "linalg.cross", truth=_cross, operands=_PAIR, shapes=("5x3",), dtypes=_FLOAT32
    ),
    _product(
        "jnp.linalg.multi_dot",
        "linalg.multi_dot",
        "2x4__4x3__3x3",
        call=Call(lambda f, *chain: f(chain), truth=lambda f, *chain: f(*chain)),
        truth=lambda a, b, c: a @ b @ c,
        operands=_TRIPLE,
        families=_FINITE,
    ),
    _product(
        "jnp.linalg.matrix_power",
        "linalg.matrix_power",
        "4x4",
        call=lambda f, a: f(a, 3),
        operands=_TRIPLE[:1],
        families=_FINITE,
    ),
    function(
        "jnp.linalg.diagonal", "linalg.diagonal", operands=(Items(),), dtypes=_FLOAT32, bound=Bound.EXACT
    ),
)
EXCLUDED = {
    "jnp.einsum_path": "gives an order of contraction, and no numbers",
    "jnp.linalg.matrix_transpose": "only swaps the last two axes",
}
