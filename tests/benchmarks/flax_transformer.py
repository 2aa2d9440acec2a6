"""An ordinary small language model in Flax, with seeded weights."""

import flax.linen as nn
import jax
import numpy as np

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, TOKENS = 1000, 128, 4, 4, 2, 32
IDS = np.random.default_rng(0).integers(0, VOCABULARY, (BATCH, TOKENS), np.int32)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x = x + nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        positions = self.param("positions", nn.initializers.normal(0.02), (TOKENS, WIDTH))
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        for _ in range(LAYERS):
            x = Block()(x, mask)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def initialised():
    """`init` runs op by op, and compiles about as much as opdiff does."""
    model = Transformer()
    return model.apply, (model.init(jax.random.key(0), IDS), IDS)


def loaded():
    """With NumPy's arrays, as a checkpoint gives them."""
    model, normal = Transformer(), np.random.default_rng(1).standard_normal

    def weight(path, like):
        return normal(like.shape, np.float32) / 20 + (path[-1].key == "scale")

    shapes = jax.eval_shape(model.init, jax.random.key(0), IDS)
    return model.apply, (jax.tree.map_with_path(weight, shapes), IDS)
