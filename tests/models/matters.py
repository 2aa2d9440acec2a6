"""Two fragile lines, of which one matters for the outputs."""

import jax.numpy as jnp
import numpy as np


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def bad_ground_distance():
    """The haversine 1 - cos cancels and puts the distances up to 14% off.

    The refraction term is wholly lost, a larger relative error, but it is 1e-8 of the factor that it joins.
    """

    def fn(angle, refraction):
        delay = jnp.log(1 + refraction)
        haversine = (1 - jnp.cos(angle)) / 2  # culprit
        metres = 2 * 6.371e6 * jnp.arcsin(jnp.sqrt(haversine))
        return metres * (1 + delay)

    return fn, (np.float32([4.3e-4, 5.4e-4, 7.3e-4, 9.1e-4]), np.float32([1e-8, 2e-8, 3e-8, 4e-8]))


def bad_acidity():
    """The small root cancels and is up to 18% off.

    The exp in the gate overflows to inf, but the gate is then 0, which is right to within 1e-40.
    """

    def fn(b, c, switch):
        root = (-b + jnp.sqrt(b * b + 4 * c)) / 2  # culprit
        gate = 1 / (1 + jnp.exp(-switch))
        return root * (1 + gate)

    return fn, (
        np.float32([900, 1100, 1500, 2100]),
        np.float32([0.1, 0.15, 0.3, 0.7]),
        np.float32([-120, 2, -95, 0]),
    )


def bad_survival_score():
    """1 - exp(-hazard) cancels and its logarithm is 2% to 3% off.

    The drift penalty cancels as well and is far more wrong, but it is under 1e-6 of the result.
    """

    def fn(hazard, count):
        drift = jnp.sqrt(count + 1) - jnp.sqrt(count)
        p_event = 1 - jnp.exp(-hazard)  # culprit
        return -jnp.log(p_event) + 1e-2 * drift

    return fn, (np.float32([3.6e-8, 8.2e-8, 4e-8, 1.4e-7]), np.float32([3e7, 5e7, 8e7, 9e7]))


def clean_dropped_metrics():
    """Clean. The perplexity overflows, and the caller throws the metrics away."""

    def loss_and_metrics(log_p):
        total = -log_p.sum()
        return total / log_p.size, {"sequence_perplexity": jnp.exp(total)}

    def fn(log_p):
        loss, _ = loss_and_metrics(log_p)
        return loss

    return fn, (-3 - np.abs(_normal(0, 64)),)


def clean_series_switch():
    """Clean. The direct formula cancels for small x, and exactly there the series is selected instead."""

    def fn(x):
        direct = (jnp.exp(x) - 1) / x
        series = 1 + x / 2 + x * x / 6
        return jnp.where(jnp.abs(x) < 1e-2, series, direct)

    return fn, (np.float32([1e-8, -3e-7, 2e-6, 0.8, -1.5, 2.0]),)


def clean_far_root():
    """Clean. Both roots are computed; the near one cancels, and only the far one is returned."""

    def roots(b, c):
        d = jnp.sqrt(b * b - 4 * c)
        return jnp.stack([(b - d) / 2, (b + d) / 2], -1)

    def fn(b, c):
        return roots(b, c)[:, 1]

    return fn, (np.float32([4e3, 7e3, 9e3]), np.float32([0.3, 0.5, 1.1]))
