"""A JAX port of `original.py` with two mistakes, and the same port corrected."""

from functools import partial
from typing import Any

import jax

from opdiff.examples.weights import batch, checkpoint


def block(params: Any, x: Any, epsilon: float = 1e-6, approximate: bool = True) -> Any:
    h = jax.nn.standardize(x, epsilon=epsilon)  # Flax's epsilon is not PyTorch's.
    h = h * params["norm.weight"] + params["norm.bias"]
    h = h @ params["up.weight"] + params["up.bias"]
    h = jax.nn.gelu(h, approximate)  # Nor is JAX's GELU.
    return x + h @ params["down.weight"] + params["down.bias"]


def make() -> tuple[Any, ...]:
    return block, ({name: value.T for name, value in checkpoint().items()}, batch())


def corrected() -> tuple[Any, ...]:
    return partial(block, epsilon=1e-5, approximate=False), make()[1]
