"""A Flax NNX transformer and an Equinox model, each with a loss, a gradient and an Optax step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

WIDTH, WORDS = 32, 50
PRECISIONS = {
    "float32": (jnp.float32, jnp.float32),
    "mixed": (jnp.bfloat16, jnp.float32),
    "bfloat16": (jnp.bfloat16, jnp.bfloat16),
}
"""The dtypes of the computation and of the weights."""


class Block(nnx.Module):
    def __init__(self, **options):
        self.before, self.after = nnx.LayerNorm(WIDTH, **options), nnx.LayerNorm(WIDTH, **options)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, **options)
        self.up, self.down = nnx.Linear(WIDTH, 64, **options), nnx.Linear(64, WIDTH, **options)

    def __call__(self, x, mask):
        x = x + self.attention(self.before(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.after(x))))


class Transformer(nnx.Module):
    def __init__(self, **options):
        self.emb = nnx.Embed(WORDS, WIDTH, **options)
        self.blocks = nnx.List([Block(**options) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, WORDS, **options)

    def __call__(self, tokens):
        x = self.emb(tokens)
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.head(x)


class Mixer(eqx.Module):
    emb: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.emb, self.norm = eqx.nn.Embedding(WORDS, WIDTH, key=keys[0]), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(4, WIDTH, key=keys[1])
        self.mlp = eqx.nn.MLP(WIDTH, WORDS, 64, 2, key=keys[2])

    def __call__(self, tokens):
        x = jax.vmap(self.emb)(tokens)
        normal = jax.vmap(self.norm)(x)
        return jax.vmap(self.mlp)(x + self.attention(normal, normal, normal))


def flax_model(compute, weights, seed):
    graph, state = nnx.split(Transformer(dtype=compute, param_dtype=weights, rngs=nnx.Rngs(seed)))
    return (lambda params, tokens: nnx.merge(graph, params)(tokens)), state


def equinox_model(compute, weights, seed):
    state, rest = eqx.partition(Mixer(jax.random.key(seed)), eqx.is_array)

    def forward(params, tokens):
        return jax.vmap(eqx.combine(jax.tree.map(lambda one: one.astype(compute), params), rest))(tokens)

    return forward, jax.tree.map(lambda one: one.astype(weights), state)


def program(model, precision, part, seed=0):
    """`part` is forward, loss, gradient or step."""
    forward, state = model(*PRECISIONS[precision], seed)
    text = np.random.default_rng(seed).integers(WORDS, size=(4, 13), dtype=np.int32)
    optimiser = optax.adamw(1e-4)

    def loss(params, tokens):
        logits = forward(params, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params, moments, tokens):
        updates, moments = optimiser.update(jax.grad(loss)(params, tokens), moments, params)
        return optax.apply_updates(params, updates), moments  # culprit

    if part == "step":
        return step, (state, optimiser.init(state), text)
    return {"forward": forward, "loss": loss, "gradient": jax.grad(loss)}[part], (state, text)
