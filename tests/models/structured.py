"""Sharded code, kernels, factorisations and derivatives that a check could get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def _normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def clean_collectives():
    def body(x, scale):
        whole = lax.all_gather(x, "b", axis=1, tiled=True)
        part = lax.psum_scatter(whole, "b", scatter_dimension=1, tiled=True)
        part = lax.fori_loop(0, 3, lambda _, one: jax.nn.relu(one).at[0].add(1.0), part)
        moved = lax.ppermute(part, "a", [(0, 1)]) + lax.all_to_all(x, "b", 0, 0, tiled=True)
        return moved * scale + lax.pmean(x.mean(0), "a") + lax.axis_index("a")

    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    fn = jax.shard_map(body, mesh=mesh, in_specs=(P("b", "a"), P()), out_specs=P("b", "a"))
    return fn, (_normal(4, 4), np.float32(2))


def bad_variance_over_devices():
    def body(x):
        mean = lax.pmean(x.mean(0), "a")
        return lax.pmean((x * x).mean(0), "a") - mean * mean  # culprit

    mesh = jax.make_mesh((4,), ("a",))
    x = jax.device_put(_normal(16, 4) + 500, jax.NamedSharding(mesh, P("a")))
    return (lambda x: jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P())(x * 2) + 1), (x,)


def clean_running_sum_kernel():
    def kernel(x, out, total):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        @pl.loop(0, 2)
        def _(row):
            total[pl.ds(row, 1), :] += x[pl.ds(row, 1), :]

        out[0, :] = total[1] * pl.num_programs(0)

    fn = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((20, 4), "f"),
        grid=(20,),
        in_specs=[pl.BlockSpec((None, 2, 4), lambda at: (at, 0, 0))],
        out_specs=pl.BlockSpec((1, 4), lambda at: (at, 0)),
        scratch_shapes=[pltpu.VMEM((2, 4), "f")],
        interpret=True,
    )
    return fn, (_normal(20, 2, 4),)


def bad_rule_of_a_kernel():
    def kernel(x, out):
        out[...] = jnp.tanh(x[...]) * pl.program_id(0)

    @jax.custom_vjp
    def scaled_tanh(x):
        block = pl.BlockSpec((4,), lambda at: (at,))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, like, grid=(2,), in_specs=[block], out_specs=block, interpret=True)(x)

    scaled_tanh.defvjp(lambda x: (scaled_tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

    def fn(x):
        return lax.scan(lambda x, _: (scaled_tanh(x) + x, None), x, length=3)[0]  # culprit

    return fn, (_normal(8),)


def clean_factorisations():
    def fn(a, b):
        s, linalg = a @ a.T + jnp.eye(6), jnp.linalg
        spectra = linalg.eigh(s), linalg.svd(a), linalg.eigvals(s), lax.top_k(a, 2)
        return linalg.solve(s, b), linalg.qr(a), linalg.cholesky(s), linalg.slogdet(s), *spectra

    return fn, (_normal(6, 6), _normal(6))


def bad_normal_equations():
    def fn(a, b):
        return jnp.linalg.solve(a.T @ a, a.T @ b)  # culprit

    times = np.linspace(0, 1, 30, dtype="f")
    return fn, (np.float32(np.vander(times, 6)), np.sin(times))


def clean_masks():
    def fn(logits, mask, padded):
        return jax.nn.log_softmax(logits + mask), jnp.where(jnp.isnan(padded), 0, padded).sum()

    return fn, (_normal(3, 4), np.triu(np.full((3, 4), -np.inf, "f"), 1), np.float32([1, np.nan]))


def clean_kinks_and_ties():
    def fn(x, tied):
        kinks = jax.nn.relu(x) + jnp.abs(x) + jnp.where(x > 0, x, 0.1 * x) + jnp.clip(x, 0, 1)
        return (kinks + x * lax.stop_gradient(x)).sum() + tied.max() + jnp.median(tied) + jnp.sort(tied)[0]

    return fn, (np.float32([0, 1, -1, 0, 2]), np.ones(3, "f"))


def bad_overflow_in_the_other_branch():
    def fn(x):
        return jnp.where(x > 20, x, jnp.log1p(jnp.exp(x))).sum()  # culprit

    return fn, (np.float32([100, 4]),)


def clean_complex_times_a_scalar():
    return (lambda x: jnp.exp(1j * x).real), (_normal(8),)


def clean_converged_solver():
    def fn(a, b):
        return jax.scipy.sparse.linalg.cg(a @ a.T + 8 * jnp.eye(8), b, tol=1e-7)[0]

    return fn, (_normal(8, 8), _normal(8))


def clean_sums_that_are_meant_to_be_lost():
    mask = np.triu(np.full((6, 6), -1e9, "f"), 1)
    return (lambda q, mask, v: (q @ q.T + mask, v + 1e-8)), (_normal(6, 4), mask, 1 + _normal(5) ** 2)


def bad_hilbert_solve():
    def fn(a, b):
        return jnp.linalg.solve(a, b)  # culprit

    return fn, (np.float32(1 / (1 + np.arange(8) + np.arange(8)[:, None])), _normal(8))


def bad_clipped_update():
    def fn(w, g):
        return jnp.clip(w - 1e-4 * g, -9, 9)  # culprit

    return fn, (jnp.bfloat16(2 + _normal(32) ** 2), jnp.bfloat16(_normal(32)))


def bad_clipped_cotangent():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

    def fn(x):
        return 100 * clipped(x).sum()  # culprit

    return fn, (_normal(4),)
