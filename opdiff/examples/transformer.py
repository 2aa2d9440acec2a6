"""A transformer block with random weights: as it should be, and with each of three faults.

python -m opdiff mode=accuracy model=opdiff.examples.transformer:one_pass_variance
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

TOKENS, WIDTH, HEADS = 16, 32, 4
Model = tuple[Callable[..., Any], tuple[Any, ...]]


def _fast_tanh(x: Any) -> Any:
    """Stands for a vendor's kernel: a rational approximation, for all but float64."""
    if x.dtype == np.float64:
        return jnp.tanh(x)
    x = jnp.clip(x, -3, 3)
    return x * (27 + x * x) / (27 + 9 * x * x)


_fast_tanh_p = Primitive("fast_tanh")
_fast_tanh_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_fast_tanh_p, mlir.lower_fun(_fast_tanh, multiple_results=False))


def _layer_norm(x: Any, fault: str) -> Any:
    mean = x.mean(-1, keepdims=True)
    if fault == "one_pass_variance":
        variance = (x * x).mean(-1, keepdims=True) - mean * mean  # fault: one_pass_variance
    else:
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5)


def _softmax(scores: Any, fault: str) -> Any:
    if fault == "overflowing_softmax":
        weights = jnp.exp(scores)  # fault: overflowing_softmax
        return weights / weights.sum(-1, keepdims=True)
    return jax.nn.softmax(scores)


def _gelu(x: Any, fault: str) -> Any:
    if fault == "bad_kernel":
        return x * (1 + _fast_tanh_p.bind(0.7978846 * (x + 0.044715 * x**3))) / 2  # fault: bad_kernel
    return jax.nn.gelu(x)


def block(weights: dict[str, Any], x: Any, fault: str) -> Any:
    query, key, value = jnp.moveaxis(
        (_layer_norm(x, fault) @ weights["qkv"]).reshape(TOKENS, 3, HEADS, -1), 1, 0
    )
    scores = jnp.einsum("qhd,khd->hqk", query, key) * weights["sharpness"]
    attention = _softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -jnp.inf), fault)
    x = x + jnp.einsum("hqk,khd->qhd", attention, value).reshape(x.shape) @ weights["out"]
    return x + _gelu(_layer_norm(x, "") @ weights["up"], fault) @ weights["down"]


def _model(fault: str, dtype: Any = jnp.float32, offset: float = 0.0, sharpness: float = 0.35) -> Model:
    normal = np.random.default_rng(0).standard_normal
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        name: normal((WIDTH * rows, WIDTH * columns)) / (WIDTH * rows) ** 0.5
        for name, (rows, columns) in sizes.items()
    }
    arguments = ({**weights, "sharpness": np.array(sharpness)}, normal((TOKENS, WIDTH)) + offset)
    return partial(block, fault=fault), jax.tree.map(lambda array: array.astype(dtype), arguments)


def clean() -> Model:
    return _model("")


def bad_kernel() -> Model:
    return _model("bad_kernel")


def one_pass_variance() -> Model:
    return _model("one_pass_variance", jnp.bfloat16, offset=8.0)


def overflowing_softmax() -> Model:
    return _model("overflowing_softmax", sharpness=16.0)
