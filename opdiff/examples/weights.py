"""The checkpoint and the input that `original.py` and `port.py` both load."""

import numpy as np

from opdiff.cases import Array

_SHAPES = {"norm": (16,), "up": (64, 16), "down": (16, 64)}


def checkpoint() -> dict[str, Array]:
    normal = np.random.default_rng(0).standard_normal
    weights = {f"{name}.weight": normal(shape, np.float32) / 4 for name, shape in _SHAPES.items()}
    return weights | {f"{name}.bias": normal(shape[0], np.float32) / 4 for name, shape in _SHAPES.items()}


def batch() -> Array:
    return np.random.default_rng(1).standard_normal((8, 16), np.float32) / 8
