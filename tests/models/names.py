"""Models whose fault has a pytree path, a module path and a dtype."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Similarity(nnx.Module):
    def __init__(self, width, accumulate):
        self.temperature = nnx.Param(jnp.float32(width**-0.5))
        self.accumulate = accumulate

    def __call__(self, h):
        h = h.astype(jnp.float16)
        scores = jnp.matmul(h, h.T, preferred_element_type=self.accumulate)  # culprit
        return scores.astype(jnp.float32) * self.temperature[...]


class Tower(nnx.Module):
    def __init__(self, accumulate, rngs):
        self.project = nnx.Linear(8, 16, rngs=rngs)
        self.similarity = Similarity(16, accumulate)

    def __call__(self, x):
        h = self.project(x)
        return {"embedding": h, "scores": self.similarity(h)}


class Retriever(nnx.Module):
    def __init__(self, accumulate, rngs):
        self.tower = Tower(accumulate, rngs)

    def __call__(self, x):
        return {"retrieval": self.tower(x), "input_peak": jnp.abs(x).max()}


def _retriever(accumulate):
    graph, state = nnx.split(Retriever(accumulate, nnx.Rngs(0)))

    def fn(state, x):
        return nnx.merge(graph, state)(x)

    return fn, (state, 100 * _normal(0, 4, 8))


class Clock(nn.Module):
    angle_dtype: jnp.dtype

    @nn.compact
    def __call__(self, positions):
        frequency = self.param("frequency", lambda _: jnp.float32([1.0, 0.31, 0.097, 0.03]))
        angle = (positions[:, None] * frequency).astype(self.angle_dtype)  # culprit
        return jnp.sin(angle).astype(jnp.bfloat16)


class Encoder(nn.Module):
    angle_dtype: jnp.dtype

    @nn.compact
    def __call__(self, x, positions):
        content = nn.Dense(4, name="embed")(x)
        return {"content": content, "timing": Clock(self.angle_dtype, name="clock")(positions)}


class Transcriber(nn.Module):
    angle_dtype: jnp.dtype

    @nn.compact
    def __call__(self, x, positions):
        return {"features": Encoder(self.angle_dtype, name="encoder")(x, positions)}


def _transcriber(angle_dtype):
    model = Transcriber(angle_dtype)
    x, positions = _normal(1, 6, 3), np.arange(701, 707, dtype=np.float32)

    def fn(variables, x, positions):
        return model.apply(variables, x, positions)

    return fn, (model.init(jax.random.key(0), x, positions), x, positions)


class NaiveSquash(eqx.Module):
    gain: jax.Array

    def __call__(self, u):
        action = jnp.tanh(self.gain * u)
        log_det = jnp.log(1 - jnp.square(action))  # culprit
        return action, log_det


class StableSquash(eqx.Module):
    gain: jax.Array

    def __call__(self, u):
        z = jnp.abs(self.gain * u)
        return jnp.tanh(self.gain * u), 2 * (np.log(2).item() - z - jax.nn.softplus(-2 * z))


class Actor(eqx.Module):
    trunk: eqx.nn.Linear
    heads: list

    def __call__(self, obs):
        u = obs + 0.1 * self.trunk(obs)
        return [dict(zip(("action", "log_det"), head(u), strict=True)) for head in self.heads]


def _actor(squash):
    model = Actor(
        eqx.nn.Linear(3, 3, key=jax.random.key(0)), [squash(jnp.float32(0.5)), squash(jnp.float32(6.0))]
    )

    def fn(model, obs):
        return model(obs)

    return fn, (model, np.float32([2.5, -1.8, 2.2]))


def bad_nnx_retriever():
    """out['retrieval']['scores'] has infs. The product overflows in float16, in module tower/similarity
    (Similarity).
    """
    return _retriever(jnp.float16)


def bad_linen_transcriber():
    """out['features']['timing'] is wrong. Angles near 700 are rounded to bfloat16, in module encoder/clock
    (Clock).
    """
    return _transcriber(jnp.bfloat16)


def bad_equinox_actor():
    """out[1]['log_det'] is -inf and should be -20 to -30. 1 - tanh^2 cancels in float32, in heads[1]
    (NaiveSquash).
    """
    return _actor(NaiveSquash)


def clean_nnx_retriever():
    """Clean. float16 operands, accumulated in float32: the scores are right to float16 rounding."""
    return _retriever(jnp.float32)


def clean_linen_transcriber():
    """Clean. The angles stay in float32, and only the sines are rounded to bfloat16."""
    return _transcriber(jnp.float32)


def clean_equinox_actor():
    """Clean. tanh saturates, but the log determinant is taken through softplus."""
    return _actor(StableSquash)
