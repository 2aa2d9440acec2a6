"""One model of 32 layers, under `scan` and unrolled."""

import jax
import numpy as np

LAYERS, WIDTH = 32, 256
_RANDOM = np.random.default_rng(0)
WEIGHTS = _RANDOM.standard_normal((LAYERS, 2, WIDTH, WIDTH), np.float32) / 16
X = _RANDOM.standard_normal((16, WIDTH), np.float32)


def layer(x, first, second):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ first) @ second


def scanned():
    def fn(weights, x):
        return jax.lax.scan(lambda x, pair: (layer(x, *pair), None), x, weights)[0]

    return fn, ((WEIGHTS[:, 0].copy(), WEIGHTS[:, 1].copy()), X)


def unrolled():
    def fn(weights, x):
        for pair in weights:
            x = layer(x, *pair)
        return x

    return fn, (list(map(tuple, WEIGHTS)), X)
