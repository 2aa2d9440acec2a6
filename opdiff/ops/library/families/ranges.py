"""Functions of jax.numpy that make arrays: ranges, windows, indices and bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opdiff.cases import Array, Domain, Indices, Terms, Values
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.families.moves import move, no_twin
from opdiff.ops.library.families.searching import integers
from opdiff.ops.library.table import Call, Meaning, function
from opdiff.ops.record import Function, Op

_NO_OPERANDS: Mapping[str, Any] = {"operands": (), "shapes": ("scalar",), "dtypes": ("float32",)}
_POINTS, _LENGTH, _BETA = 50, 400, 12.0


def _linspace(start: Array, stop: Array, count: int) -> Truth:
    """Errors are relative to the ends. Nothing is evenly spaced between ends that are not finite."""
    scale = magnitudes(start) + magnitudes(stop)
    return Truth(
        np.linspace(start, stop, count), scale, undefined=~np.isfinite(start + stop), rule=Rule.COMPOSITE
    )


def _powers(value: Array) -> Truth:
    """Their logarithms are evenly spaced, with errors relative to those of the ends."""
    return Truth(value, value * (1 + np.abs(np.log(value[[0, -1]])).sum(0)), rule=Rule.COMPOSITE)


def _spaced(name: str, torch: str | None, truth: Function, source: Any, **fields: Any) -> Op:
    call = Call(lambda f, a, b: f(a, b, _POINTS), lambda f, a, b: f(a, b, _POINTS, dtype=a.dtype))
    # Only JAX takes arrays of ends, and they are what gives the op a derivative case.
    arrays = Call(lambda f, a, b: f(a, b, 7), no_twin, shapes=("4",))
    return function(
        name,
        torch,
        call,
        truth=truth,
        operands=(source, source),
        shapes=("scalar",),
        calls={"arrays": arrays},
        **fields,
    )


def _window(name: str, torch: str, *beta: float) -> Op:
    def truth(length: int, *beta: float) -> Truth:
        # Errors are relative to the peak, and Kaiser's exponential multiplies them by beta.
        return Truth(getattr(np, name)(length, *beta), 1.0 + sum(beta), rule=Rule.COMPOSITE)

    def periodic(f: Function) -> Truth:
        longer = f(9, *beta)
        return Truth(longer.value[:-1], longer.scale, rule=longer.rule)

    meaning = Meaning(
        "JAX's window is symmetric, and PyTorch's is periodic",
        f"jnp.{name}(n + 1{', beta' if beta else ''})[:-1]",
        Call(lambda f: f(8, *beta), lambda f: f(8)),
        Call(lambda f: f(9, *beta)[:-1], truth=periodic),
    )
    call = Call(lambda f: f(_LENGTH, *beta), lambda f: f(_LENGTH, periodic=False))
    return function(f"jnp.{name}", torch, call, truth=truth, meanings=[meaning], **_NO_OPERANDS)


def _triangle(name: str) -> Op:
    call = Call(lambda f: f(4, 1, 5), lambda f: tuple(f(4, 5, 1)))
    return integers(name, name, call, **_NO_OPERANDS)


def _positions(length: int) -> Mapping[str, Any]:
    return {"operands": (Indices(length, may_stray=False),), "dtypes": ("int32",)}


OPS = (
    _spaced("jnp.linspace", "linspace", _linspace, Terms()),
    # The domains keep every power within float16.
    _spaced(
        "jnp.logspace",
        "logspace",
        lambda *ends: _powers(np.logspace(*ends)),
        Values(Domain(-4, 4)),
        families=("uniform",),
    ),
    _spaced(
        "jnp.geomspace",
        None,
        lambda *ends: _powers(np.geomspace(*ends)),
        Values(Domain(0.001, 100)),
        families=("uniform",),
    ),
    function("jnp.arange", "arange", lambda f: f(-3.0, 100.05, 0.1), bound=Bound.BY_NORM, **_NO_OPERANDS),
    _window("hanning", "hann_window"),
    _window("hamming", "hamming_window"),
    _window("blackman", "blackman_window"),
    _window("bartlett", "bartlett_window"),
    _window("kaiser", "kaiser_window", _BETA),
    move("eye", "eye", lambda f: f(4, 5), **_NO_OPERANDS),
    move("tri", None, lambda f: f(4, 5, -1), **_NO_OPERANDS),
    _triangle("tril_indices"),
    _triangle("triu_indices"),
    integers("indices", None, lambda f: f((3, 4)), **_NO_OPERANDS),
    integers("unravel_index", "unravel_index", lambda f, i: f(i, (3, 4, 5)), **_positions(60)),
    integers("ravel_multi_index", None, lambda f, i: f(tuple(i), (3, 4, 5, 6), mode="wrap"), **_positions(9)),
    integers(
        "packbits",
        None,
        truth=lambda x: Truth(np.packbits(x), dtype="uint8"),
        dtypes=("bool",),
        shapes=("3x19",),
    ),
    integers("unpackbits", None, truth=lambda x: np.unpackbits(x.astype(np.uint8)), dtypes=("uint8",)),
)
