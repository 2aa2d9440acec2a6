"""A NaN or an infinity comes in with the arguments."""

import jax
import jax.numpy as jnp
import numpy as np


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bad_checkpoint():
    """Output column 1 is NaN because args[0]['layers'][1]['kernel'] is NaN at index (3, 1)."""

    def fn(params, x):
        for layer in params["layers"]:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return x

    layers = [
        {"kernel": _normal(0, 4, 5), "bias": _normal(1, 5)},
        {"kernel": _normal(2, 5, 3), "bias": _normal(3, 3)},
    ]
    layers[1]["kernel"][3, 1] = np.nan
    return fn, ({"layers": layers}, _normal(4, 2, 4))


def bad_rollout():
    """Advantages of environment 1 are all NaN because args[0].reward is +inf at index (4, 1)."""
    from typing import NamedTuple

    class Rollout(NamedTuple):
        value: jax.Array
        reward: jax.Array
        discount: jax.Array

    def fn(rollout):
        def step(future, now):
            total = now.reward + now.discount * future
            return total, total - now.value

        _, advantage = jax.lax.scan(step, jnp.zeros(3), rollout, reverse=True)
        return (advantage - advantage.mean(0)) / advantage.std(0)

    reward = _normal(5, 6, 3)
    reward[4, 1] = np.inf
    return fn, (Rollout(_normal(6, 6, 3), reward, np.full((6, 3), 0.95, np.float32)),)


def bad_cache_slot():
    """args[2]['values'] is NaN at index (5, 2), and a zero weight times NaN is NaN.

    The -inf entries of args[1] and the NaN in args[2]['keys'] are harmless and are not the answer.
    """

    def fn(query, bias, cache):
        scores = jnp.where(cache["filled"], query @ cache["keys"].T, -jnp.inf)
        return jax.nn.softmax(scores + bias) @ cache["values"]

    keys, values = _normal(7, 6, 4), _normal(8, 6, 4)
    keys[4, 0] = values[5, 2] = np.nan
    bias = np.where(np.tri(3, 6, 1), 0, -np.inf).astype(np.float32)
    return fn, (_normal(9, 3, 4), bias, {"filled": np.arange(6) < 4, "keys": keys, "values": values})


def clean_banned_tokens():
    """Clean. The -inf bias bans tokens; the loss of the allowed labels is finite."""

    def fn(logits, bias, labels):
        log_p = jax.nn.log_softmax(logits + bias)
        return -jnp.take_along_axis(log_p, labels[:, None], -1).mean()

    bias = np.float32([-np.inf, 0, 0, -np.inf, 0, 0])
    return fn, (_normal(10, 4, 6), bias, np.int32([1, 2, 5, 4]))


def clean_ragged_series():
    """Clean. The NaN padding goes through arithmetic, and is then selected away."""

    def fn(batch, scale):
        valid = jnp.arange(6) < batch["length"][:, None]
        features = jnp.log1p(jnp.square(batch["series"] * scale))
        return jnp.where(valid, features, 0).sum(-1) / batch["length"]

    length = np.int32([6, 3, 4])
    series = np.where(np.arange(6) < length[:, None], _normal(11, 3, 6), np.float32(np.nan))
    return fn, ({"series": series, "length": length}, np.float32(1.5))


def clean_shortest_paths():
    """Clean. +inf stands for no edge. The graph is connected, so every distance comes out finite."""

    def fn(edges):
        def relax(d, _):
            return (d[:, :, None] + d[None]).min(1), None

        return jax.lax.scan(relax, edges, length=3)[0]

    edges = np.full((5, 5), np.inf, np.float32)
    np.fill_diagonal(edges, 0)
    edges[np.arange(5), (np.arange(5) + 1) % 5] = [1.2, 0.7, 2.1, 0.4, 1.6]
    return fn, (edges,)
