"""Thirty wrong programs: each must be reported."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax
from jax.experimental import pallas as pl

from tests.answers.calls import explained, matched


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def integers(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape), jnp.int32)


def ported(port, original, *args):
    tensors = tuple(torch.from_numpy(np.array(arg)) for arg in args)
    return explained(port, *args, baseline=(original, tensors))


# Kernels


def kernel_split_k_rounds_every_step():
    """The matmul adds its 128 K tiles into the bfloat16 output, so it rounds the sum at every step."""

    def body(a_ref, b_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        tile = jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)
        out_ref[...] += tile.astype(out_ref.dtype)

    def matmul(a, b):
        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct((8, 8), a.dtype),
            grid=(a.shape[1] // 32,),
            in_specs=[pl.BlockSpec((8, 32), lambda k: (0, k)), pl.BlockSpec((32, 8), lambda k: (k, 0))],
            out_specs=pl.BlockSpec((8, 8), lambda k: (0, 0)),
            interpret=True,
        )(a, b)

    return matched(matmul, lambda a, b: a @ b, normal(1, 8, 4096), normal(2, 4096, 8), dtypes=["bfloat16"])


def kernel_mean_square_drops_tail():
    """The tile count is rounded down, so the last 3 of 4099 columns are never read."""

    def mean_square(x):
        tiles = x.shape[1] // 128
        blocks = x[:, : tiles * 128].reshape(len(x), tiles, 128).astype(jnp.float32)
        return ((blocks**2).sum(2).sum(1) / x.shape[1]).astype(x.dtype)

    return matched(mean_square, lambda x: (x**2).mean(1), normal(3, 4, 4099), dtypes=["bfloat16"])


def kernel_running_max_starts_at_zero():
    """The online logsumexp starts its maximum at 0, so rows of very negative logits give -inf."""

    def logsumexp(x):
        def step(carry, tile):
            top, total = carry
            new_top = jnp.maximum(top, tile.max(1))
            total = total * jnp.exp(top - new_top) + jnp.exp(tile - new_top[:, None]).sum(1)
            return (new_top, total), None

        zeros = jnp.zeros(len(x), x.dtype)
        (top, total), _ = lax.scan(step, (zeros, zeros), x.reshape(len(x), -1, 32).swapaxes(0, 1))
        return top + jnp.log(total)

    return matched(logsumexp, lambda x: np.logaddexp.reduce(x, axis=1), normal(4, 6, 256))


def kernel_softmax_shifts_by_masked_maximum():
    """The shift includes masked scores, so one large masked score turns the whole row to zeros."""

    def softmax(scores, keep):
        weights = jnp.exp(scores - scores.max(-1, keepdims=True)) * keep
        return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)

    def reference(scores, keep):
        scores = np.where(keep, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    return matched(softmax, reference, normal(5, 24, 24), jnp.tri(24, dtype=bool))


def kernel_nanmean_discards_infinities():
    """The nanmean tests isfinite for "not NaN", so a row that holds inf gets an ordinary mean."""

    def nanmean(x):
        valid = jnp.isfinite(x)
        return jnp.where(valid, x, 0).sum(1) / valid.sum(1)

    x = normal(6, 12, 64).at[2, 5].set(jnp.nan).at[9, 11].set(jnp.nan).at[7, 40].set(jnp.inf)
    return matched(nanmean, lambda x: np.nanmean(x, axis=1), x)


def kernel_argmax_stored_in_input_dtype():
    """The token index is stored as bfloat16, which rounds indices above 256 to other tokens."""

    def body(x_ref, out_ref):
        out_ref[...] = jnp.argmax(x_ref[...], axis=1).astype(out_ref.dtype)

    def argmax(x):
        return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape[:1], x.dtype), interpret=True)(x)

    return matched(argmax, lambda x: np.argmax(x, axis=1), normal(7, 16, 1000), dtypes=["bfloat16"])


def kernel_output_dtype_hard_coded():
    """The output is declared bfloat16 whatever comes in, so float32 callers get three digits."""

    def body(gate_ref, up_ref, out_ref):
        out_ref[...] = (jax.nn.silu(gate_ref[...]) * up_ref[...]).astype(out_ref.dtype)

    def swiglu(gate, up):
        shape = jax.ShapeDtypeStruct(gate.shape, jnp.bfloat16)
        return pl.pallas_call(body, out_shape=shape, interpret=True)(gate, up)

    def reference(gate, up):
        return jax.nn.silu(gate) * up

    return matched(swiglu, reference, normal(8, 8, 128), normal(9, 8, 128), dtypes=["float32"])


def kernel_segment_sums_from_one_cumsum():
    """Segment sums are differences of one running sum, so small segments after a large one vanish."""

    def segment_sums(x):
        return jnp.diff(jnp.cumsum(x)[15::16], prepend=0.0)

    energy = jnp.abs(normal(10, 16, 16)).at[0].multiply(1e4).at[12:].multiply(1e-4).ravel()
    return matched(segment_sums, lambda x: x.reshape(-1, 16).sum(1), energy)


def kernel_adamw_forgets_weight_decay():
    """The fused AdamW step leaves out the weight decay, a term of 3e-6 times the parameter."""
    rate, decay, eps = 3e-4, 0.01, 1e-8

    def step(param, moment, rms):
        return param - rate * moment / (jnp.abs(rms) + eps)

    def reference(param, moment, rms):
        return param - rate * (moment / (np.abs(rms) + eps) + decay * param)

    return matched(step, reference, normal(11, 512), normal(12, 512), 1 + jnp.abs(normal(13, 512)))


def kernel_unbiased_variance_divides_by_n():
    """The sample variance of 96 values divides by n where n - 1 is asked for, a bias of 1%."""

    def variance(x):
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(1, keepdims=True)
        return (centred**2).mean(1).astype(x.dtype)

    return matched(variance, lambda x: np.var(x, axis=1, ddof=1), normal(14, 32, 96), dtypes=["bfloat16"])


def kernel_rmsnorm_backward_uses_other_eps():
    """The backward pass recomputes the norm with eps 1e-12 for 1e-6, which is wrong on small inputs."""

    def reference(x):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def backward(x, cotangent):
        scale = lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12)
        unit = x * scale
        return (scale * (cotangent - unit * (cotangent * unit).mean(-1, keepdims=True)),)

    rmsnorm = jax.custom_vjp(reference)
    rmsnorm.defvjp(lambda x: (reference(x), x), backward)
    return matched(rmsnorm, reference, normal(15, 8, 64, scale=3.0), grad=True)


def kernel_max_pool_pays_every_tie():
    """The backward pass gives the whole cotangent to each tied maximum, so ties multiply it."""

    def reference(x):
        return x.max(-1)

    def backward(x, cotangent):
        return (jnp.where(x == x.max(-1, keepdims=True), cotangent[..., None], 0),)

    pool = jax.custom_vjp(reference)
    pool.defvjp(lambda x: (reference(x), x), backward)
    return matched(pool, reference, normal(16, 8, 16, 4), grad=True)


def kernel_loss_backward_assumes_unit_cotangent():
    """The backward pass of the scalar loss ignores its cotangent, so any loss weight is lost."""

    def reference(prediction, target):
        return 0.5 * ((prediction - target) ** 2).mean()

    def backward(residual, cotangent):
        return residual / residual.size, -residual / residual.size

    loss = jax.custom_vjp(reference)
    loss.defvjp(lambda prediction, target: (reference(prediction, target), prediction - target), backward)
    return matched(loss, reference, normal(17, 16, 32), normal(18, 16, 32), grad=True)


# Ports


def port_dict_values_under_each_others_keys():
    """The port files the start logits under "end" and the end logits under "start"."""

    def original(x, w):
        start, end = (x @ w).unbind(-1)
        return {"start": start, "end": end}

    def port(x, w):
        end, start = jnp.moveaxis(x @ w, -1, 0)
        return {"start": start, "end": end}

    return ported(port, original, normal(20, 4, 12, 16), normal(21, 16, 2))


def port_dataclass_lacks_auxiliary_loss():
    """The port leaves the router's z-loss, a scalar nested in a dataclass, as None."""

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Routed:
        gates: object
        losses: object

    def original(x, w):
        logits = x @ w
        gates = logits.softmax(-1)
        return Routed(gates, {"balance": gates.mean(0).square().sum(), "z": logits.logsumexp(-1).mean()})

    def port(x, w):
        logits = x @ w
        gates = jax.nn.softmax(logits)
        losses = {"balance": jnp.square(gates.mean(0)).sum(), "z": None}
        return Routed(gates, losses)

    return ported(port, original, normal(22, 10, 16), normal(23, 16, 4, scale=0.3))


def port_lstm_returns_hidden_as_cell():
    """The port returns the state (h, h) for (h, c), although it computes c correctly."""

    def original(x, cell, w):
        entry, forget, update, leave = (x @ w).chunk(4, -1)
        cell = forget.sigmoid() * cell + entry.sigmoid() * update.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        return hidden, (hidden, cell)

    def port(x, cell, w):
        entry, forget, update, leave = jnp.split(x @ w, 4, -1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(entry) * jnp.tanh(update)
        hidden = jax.nn.sigmoid(leave) * jnp.tanh(cell)
        return hidden, (hidden, hidden)

    return ported(port, original, normal(24, 4, 12), normal(25, 4, 8), normal(26, 12, 32, scale=0.3))


def port_named_tuple_filled_in_old_order():
    """The port's named tuple lists its fields in another order but is filled in the original's."""
    Original = collections.namedtuple("Posterior", "mean log_variance")
    Ported = collections.namedtuple("Posterior", "log_variance mean")

    def original(x, w):
        return Original(*(x.tanh() @ w).chunk(2, -1))

    def port(x, w):
        return Ported(*jnp.split(jnp.tanh(x) @ w, 2, -1))

    return ported(port, original, normal(27, 6, 16), normal(28, 16, 8, scale=0.3))


def port_large_ids_pass_through_float():
    """The port carries item ids near 4e7 in a float32 table, so most come back as a neighbouring id."""

    def original(scores, ids):
        best, where = scores.topk(5)
        return best, ids[where]

    def port(scores, ids):
        _, where = lax.top_k(scores, 5)
        rows = jnp.stack([scores, ids], -1)[where]
        return rows[:, 0], rows[:, 1].astype(jnp.int32)

    return ported(port, original, normal(29, 64), 40_000_000 + integers(30, 1_000_000, 64))


def port_stop_mask_is_strict():
    """The boolean "finished" output uses > for >=, which is wrong for one sequence in 512."""

    def original(log_probs, lengths):
        return {"score": log_probs.sum(-1) / lengths, "finished": lengths >= 100}

    def port(log_probs, lengths):
        return {"score": log_probs.sum(-1) / lengths, "finished": lengths > 100}

    lengths = (1 + integers(31, 98, 512)).at[::7].set(120).at[300].set(100)
    return ported(port, original, -jnp.abs(normal(32, 512, 4)), lengths)


def port_mask_by_product_makes_nan():
    """The port multiplies by the mask, so one banned token has NaN entropy where the original has 0."""

    def original(logits, allowed):
        log_probs = logits.masked_fill(allowed == 0, -torch.inf).log_softmax(-1)
        return log_probs, -log_probs.exp() * log_probs.masked_fill(allowed == 0, 0)

    def port(logits, allowed):
        log_probs = jax.nn.log_softmax(jnp.where(allowed > 0, logits, -jnp.inf))
        return log_probs, -jnp.exp(log_probs) * log_probs * allowed

    return ported(port, original, normal(33, 16, 64), jnp.ones((16, 64), jnp.float32).at[11, 7].set(0))


def port_inference_mode_hides_other_eps():
    """Behind inference_mode and dropout at p=0, the original's layer norm has eps 1e-5, the port's 1e-6."""

    @torch.inference_mode()
    def original(x, w):
        hidden = F.dropout(F.layer_norm(x, x.shape[-1:]), p=0.0, training=True)
        return hidden.relu_() @ w

    def port(x, w):
        hidden = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-6)
        return jax.nn.relu(hidden) @ w

    return ported(port, original, normal(34, 8, 32, scale=0.05), normal(35, 32, 16, scale=0.2))


# Gradients


def gradient_false_kink_at_zero_logits():
    """The loss is smooth, but at zero logits its maximum and abs give the slope -y for 0.5 - y."""

    def loss(w, x, labels):
        logits = x @ w
        return (jnp.maximum(logits, 0) - logits * labels + jnp.log1p(jnp.exp(-jnp.abs(logits)))).mean()

    labels = integers(40, 2, 32).astype(jnp.float32)
    return explained(loss, jnp.zeros(8, jnp.float32), normal(41, 32, 8), labels, grad=True)


def gradient_nan_from_unused_branch_in_scan():
    """At one step of the scan the unused exp of the ELU overflows, which makes the gradient NaN."""

    def rollout(inputs):
        def step(state, x):
            total = 0.5 * state + x
            state = jnp.where(total > 0, total, jnp.exp(total) - 1)
            return state, state

        return lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1].mean()

    return explained(rollout, normal(42, 20, 6).at[3, 2].set(95.0), grad=True)


def gradient_wrong_rule_under_tiny_weight():
    """The rule for log cosh returns sinh for tanh, in a penalty of weight 1e-9 beside a large loss."""

    @jax.custom_vjp
    def log_cosh(x):
        return jnp.logaddexp(x, -x) - np.log(2).item()

    log_cosh.defvjp(lambda x: (log_cosh(x), x), lambda x, cotangent: (cotangent * jnp.sinh(x),))

    def loss(residual, gates):
        return (residual**2).sum() + 1e-9 * log_cosh(gates).sum()

    return explained(loss, normal(43, 64), normal(44, 16), grad=True)


def gradient_rule_in_loop_misses_transpose():
    """The rule inside the loop multiplies by W for its transpose, and W is only nearly symmetric."""

    @jax.custom_vjp
    def mix(state, w):
        return state @ w

    mix.defvjp(
        lambda state, w: (state @ w, (state, w)),
        lambda saved, cotangent: (cotangent @ saved[1], saved[0].T @ cotangent),
    )

    def rollout(state, w):
        def step(index, state):
            return lax.cond(index >= 2, lambda: jnp.tanh(mix(state, w)), lambda: 0.9 * state)

        return (lax.fori_loop(0, 6, step, state) ** 2).sum()

    w = jnp.eye(8, dtype=jnp.float32) + normal(45, 8, 8, scale=0.01)
    return explained(rollout, normal(46, 4, 8, scale=0.5), w, grad=True)


def gradient_callback_rule_has_wrong_factor():
    """The derivative of the host's sinc forgets the factor pi that NumPy's sinc has in its argument."""

    @jax.custom_jvp
    def sinc(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(np.sinc, shape, x, vmap_method="sequential")

    @sinc.defjvp
    def _(primals, tangents):
        (x,), (tangent,) = primals, tangents
        value = sinc(x)
        return value, tangent * (jnp.cos(x) - value) / x

    return explained(lambda x: (sinc(x) ** 2).sum(), 0.5 + jnp.abs(normal(47, 24)), grad=True)


def gradient_saturated_rule_clamps_slope():
    """The softplus rule clips at -15, so the log of a rate at -25 gets a slope of 2e4, not 1."""

    @jax.custom_jvp
    def softplus(x):
        return jnp.logaddexp(x, 0.0)

    softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(jnp.clip(x, -15, 15)))

    def poisson_loss(raw, counts):
        rate = softplus(raw)
        return (rate - counts * jnp.log(rate)).mean()

    counts = 1 + integers(48, 5, 256).astype(jnp.float32)
    return explained(poisson_loss, normal(49, 256, scale=2.0).at[77].set(-25.0), counts, grad=True)


# Models


def model_streaming_mean_stalls():
    """The running mean is kept in bfloat16, so it stops moving long before the 3000 frames end."""

    def pooled(frames, w):
        def step(mean, item):
            frame, count = item
            return mean + (frame - mean) / count.astype(frame.dtype), None

        counts = jnp.arange(1, len(frames) + 1)
        return lax.scan(step, jnp.zeros_like(frames[0]), (frames, counts))[0] @ w

    frames = 2 + normal(50, 3000, 8, scale=0.2) + jnp.linspace(0, 1, 3000)[:, None]
    return explained(pooled, frames.astype(jnp.bfloat16), normal(51, 8, 4).astype(jnp.bfloat16))


def model_mask_added_with_wrong_sign_convention():
    """Adding 1e9 to kept scores instead of subtracting it from the others erases the scores in float32."""

    def attention(q, k, v, keep):
        scores = q @ k.T / 4.0 + 1e9 * keep.astype(q.dtype)
        return jax.nn.softmax(scores) @ v

    q, k, v = normal(52, 3, 12, 16)
    return explained(attention, q, k, v, jnp.tri(12, dtype=bool))


def model_callback_cancels_on_the_host():
    """A host callback takes the variance as E[x^2] - E[x]^2 in float32 on data near 1000."""

    def host_variance(x):
        x = np.asarray(x)
        return (x * x).mean(-1) - x.mean(-1) ** 2

    def volatility(prices):
        def one_window(window):
            shape = jax.ShapeDtypeStruct(window.shape[:-1], window.dtype)
            return jax.pure_callback(host_variance, shape, window)

        return lax.map(jax.checkpoint(one_window), prices).mean(0)

    return explained(volatility, 1000 + normal(53, 3, 6, 64, scale=0.3))
