"""Functions that return values. The question is whether JAX's derivative agrees with those values."""

import jax
import jax.numpy as jnp
import numpy as np


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bad_implicit_layer():
    """The backward rule solves with A where it needs A transposed. Values are right, both gradients are
    wrong.
    """

    @jax.custom_vjp
    def equilibrium(a, b):
        return jnp.linalg.solve(a, b)

    def forward(a, b):
        z = jnp.linalg.solve(a, b)
        return z, (a, z)

    def backward(saved, g):
        a, z = saved
        adjoint = jnp.linalg.solve(a, g)
        return -jnp.outer(adjoint, z), adjoint

    equilibrium.defvjp(forward, backward)

    def fn(w, x):
        a = jnp.eye(4) - 0.2 * w
        z = equilibrium(a, x)  # culprit
        return jnp.tanh(z)

    return fn, (_normal(0, 4, 4), _normal(1, 4))


def bad_phase():
    """The custom_jvp has the wrong sign for the real part. Derivatives for `im` and `gain` are right."""

    @jax.custom_jvp
    def angle(im, re):
        return jnp.arctan2(im, re)

    @angle.defjvp
    def angle_jvp(primals, tangents):
        (im, re), (d_im, d_re) = primals, tangents
        power = jnp.maximum(re * re + im * im, 1e-12)
        return angle(im, re), (re * d_im + im * d_re) / power

    def fn(spectrum, gain):
        phase = angle(spectrum["im"], spectrum["re"])  # culprit
        return gain * jnp.diff(phase)

    return fn, ({"re": 1 + np.abs(_normal(2, 8)), "im": _normal(3, 8)}, np.float32(0.7))


def bad_srgb():
    """Out-of-gamut negative pixels take the linear branch, slope 12.92. The unused power makes the gradient
    NaN.
    """

    def fn(pixels, exposure):
        x = pixels * exposure
        encoded = jnp.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)  # culprit
        return encoded @ jnp.float32([0.299, 0.587, 0.114])

    return fn, (np.float32([[0.2, 0.5, 0.1], [0.7, -0.04, 0.3], [0.4, 0.3, 0.9]]), np.float32(1.1))


def clean_pool_on_ties():
    """Clean. Inputs sit on the kinks of relu and abs and on ties of max. JAX gives valid subgradients."""

    def fn(x, bias):
        h = jax.nn.relu(x + bias)
        return h.reshape(-1, 2).max(-1) + 0.1 * jnp.abs(bias).sum()

    return fn, (np.float32([1, 1, 0, -2, 0.5, 0.5, 3, 0]), np.zeros(8, np.float32))


def clean_td_target():
    """Clean. The derivative differs from the values' slope on purpose, through stop_gradient."""

    def fn(w, obs, next_obs, reward):
        target = jax.lax.stop_gradient(reward + 0.9 * jnp.tanh(next_obs @ w))
        return 0.5 * jnp.square(jnp.tanh(obs @ w) - target)

    return fn, (0.5 * _normal(4, 3), _normal(5, 6, 3), _normal(6, 6, 3), _normal(7, 6))


def clean_kepler():
    """Clean. A correct implicit-function rule around a Newton loop, which looks nothing like the forward
    pass.
    """

    @jax.custom_vjp
    def anomaly(m, e):
        return jax.lax.fori_loop(0, 8, lambda _, a: a - (a - e * jnp.sin(a) - m) / (1 - e * jnp.cos(a)), m)

    def forward(m, e):
        a = anomaly(m, e)
        return a, (a, e)

    def backward(saved, g):
        a, e = saved
        g = g / (1 - e * jnp.cos(a))
        return g, jnp.sum(g * jnp.sin(a))

    anomaly.defvjp(forward, backward)

    def fn(m, e):
        return jnp.sqrt(1 - e * e) * jnp.sin(anomaly(m, e))

    return fn, (np.float32([0.3, 0.9, 1.7, 2.4]), np.float32(0.4))
