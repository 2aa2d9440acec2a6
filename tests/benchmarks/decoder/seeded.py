"""The sizes and seeded weights of a decoder like TinyLlama, which has 1.1 billion bfloat16 parameters.

DECODER_LAYERS gives it fewer layers.
"""

import os

import ml_dtypes
import numpy as np

VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 32000, 2048, 5632, 32, 4, 64
LAYERS = int(os.environ.get("DECODER_LAYERS", "22"))
EPSILON, THETA = 1e-5, 10000.0
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 16, np.int32)
_LAYER = {
    "attention_norm": (WIDTH,),
    "query": (WIDTH, WIDTH),
    "key": (KV_HEADS * HEAD_DIM, WIDTH),
    "value": (KV_HEADS * HEAD_DIM, WIDTH),
    "out": (WIDTH, WIDTH),
    "mlp_norm": (WIDTH,),
    "gate": (HIDDEN, WIDTH),
    "up": (HIDDEN, WIDTH),
    "down": (WIDTH, HIDDEN),
}
SHAPES = {
    "embedding": (VOCABULARY, WIDTH),
    **{f"layers.{at}.{name}": shape for at in range(LAYERS) for name, shape in _LAYER.items()},
    "norm": (WIDTH,),
    "head": (VOCABULARY, WIDTH),
}


def weights():
    """Drawn from a table of normal values, which is several times as fast as drawing each anew."""
    generator = np.random.default_rng(1)
    normal = generator.standard_normal(1 << 16)
    kernels, scales = (
        one.astype(ml_dtypes.bfloat16).view(np.uint16) for one in (normal / 50, 1 + normal / 10)
    )
    for name, shape in SHAPES.items():
        draws = generator.integers(0, 1 << 16, shape, np.uint16)
        yield name, (kernels if shape[1:] else scales)[draws].view(ml_dtypes.bfloat16)
