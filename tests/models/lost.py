"""Errors that pile up over a loop, and updates that rounding swallows."""

import jax
import jax.numpy as jnp
import numpy as np


def _normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _losses():
    return jnp.float16(np.random.default_rng(0).uniform(0.5, 1.0, 3000))


def bad_epoch_loss():
    """The mean is 0.75. The float16 total rounds more and more coarsely, and stops at 2048: 0.68."""

    def fn(losses):
        def step(total, loss):
            return total + loss, None  # culprit

        total, _ = jax.lax.scan(step, jnp.zeros((), losses.dtype), losses)
        return total / losses.shape[0]

    return fn, (_losses(),)


def bad_odometer():
    """Each float32 step is rounded the same way at this offset. The distances 10, 22, 34 come out 8% to 56%
    off.
    """

    def fn(start, velocity):
        def step(state):
            i, position = state
            position = position + 0.01 * velocity  # culprit
            return i + 1, position

        _, end = jax.lax.while_loop(lambda state: state[0] < 1000, step, (0, start))
        return end - start

    return fn, (np.float32([1.5e5, 1.6e5, 1.7e5]), np.float32([1.0, 2.2, 3.4]))


def bad_target_network():
    """After 400 soft updates the target should be 87% of the way to the online weights. In bfloat16 it
    stalls.
    """

    def fn(target, online):
        def soft_update(old, new):
            return old + 0.005 * (new - old)  # culprit

        def step(target, _):
            return jax.tree.map(soft_update, target, online), None

        return jax.lax.scan(step, target, length=400)[0]

    target = {"w": 1.4 + 0.1 * _normal(1, 4, 4), "b": 1.4 + 0.1 * _normal(2, 4)}
    online = jax.tree.map(lambda w: w + 0.4, target)
    return fn, jax.tree.map(jnp.bfloat16, (target, online))


def clean_compensated_loss():
    """Clean. Each float16 addition loses bits, and Kahan's correction puts them back. The mean is 0.75."""

    def fn(losses):
        def step(state, loss):
            total, lost = state
            term = loss - lost
            new_total = total + term
            return (new_total, (new_total - total) - term), None

        zero = jnp.zeros((), losses.dtype)
        (total, _), _ = jax.lax.scan(step, (zero, zero), losses)
        return total / losses.shape[0]

    return fn, (_losses(),)


def clean_master_weights():
    """Clean. The soft updates are made on a float32 copy, which is rounded to bfloat16 once."""

    def fn(target, online):
        def step(master, _):
            return master + 0.005 * (online.astype(jnp.float32) - master), None

        master, _ = jax.lax.scan(step, target.astype(jnp.float32), length=400)
        return master.astype(target.dtype)

    target = 1.4 + 0.1 * _normal(1, 4, 4)
    return fn, (jnp.bfloat16(target), jnp.bfloat16(target + 0.4))


def clean_converged_series():
    """Clean. Late terms of the series for exp are swallowed, because the sum has converged."""

    def fn(x):
        def step(k, state):
            total, term = state
            term = term * x / k
            return total + term, term

        return jax.lax.fori_loop(1, 25, step, (jnp.ones_like(x), jnp.ones_like(x)))[0]

    return fn, (np.float32([0.5, 0.9, 1.3, 2.0]),)
