"""Thirty right programs: none may be reported."""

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


def kernel_split_k_with_wide_accumulator():
    """The 16-bit matmul runs over 64 K tiles, but sums them in float32 and rounds once."""

    def body(a_ref, b_ref, out_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)

    def matmul(a, b):
        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct((8, 8), jnp.float32),
            grid=(a.shape[1] // 128,),
            in_specs=[pl.BlockSpec((8, 128), lambda k: (0, k)), pl.BlockSpec((128, 8), lambda k: (k, 0))],
            out_specs=pl.BlockSpec((8, 8), lambda k: (0, 0)),
            interpret=True,
        )(a, b).astype(a.dtype)

    a, b = normal(1, 8, 8192), normal(2, 8192, 8)
    return matched(matmul, lambda a, b: a @ b, a, b, dtypes=["bfloat16", "float16"])


def kernel_compensated_sum_of_cancelling_values():
    """The 4096 terms nearly cancel and are added one by one, but with Neumaier's compensation."""

    def total(x):
        def step(carry, term):
            running, lost = carry
            new = running + term
            larger = jnp.abs(running) >= jnp.abs(term)
            return (new, lost + jnp.where(larger, (running - new) + term, (term - new) + running)), None

        zeros = jnp.zeros_like(x[0])
        (running, lost), _ = lax.scan(step, (zeros, zeros), x)
        return running + lost

    x = normal(3, 4096, 8)
    return matched(total, lambda x: x.sum(0), x - x.mean(0))


def kernel_online_logsumexp_with_empty_tiles():
    """Leading tiles and one whole row are -inf, and the guarded shift keeps inf - inf from arising."""

    def logsumexp(x):
        def step(carry, tile):
            top, total = carry
            new_top = jnp.maximum(top, tile.max(1))
            shift = jnp.where(jnp.isfinite(new_top), new_top, 0)
            total = total * jnp.exp(top - shift) + jnp.exp(tile - shift[:, None]).sum(1)
            return (new_top, total), None

        tiles = x.astype(jnp.float32).reshape(len(x), -1, 32).swapaxes(0, 1)
        start = jnp.full(len(x), -jnp.inf, jnp.float32), jnp.zeros(len(x), jnp.float32)
        (top, total), _ = lax.scan(step, start, tiles)
        return (top + jnp.log(total)).astype(x.dtype)

    x = normal(4, 6, 256).at[1, :96].set(-jnp.inf).at[4].set(-jnp.inf)
    return matched(logsumexp, lambda x: np.logaddexp.reduce(x, axis=1), x, dtypes=["float32", "bfloat16"])


def kernel_softmax_with_empty_row():
    """A row with nothing kept gives zeros, as in the reference, and masked scores never enter the shift."""

    def body(scores_ref, keep_ref, out_ref):
        scores = jnp.where(keep_ref[...], scores_ref[...].astype(jnp.float32), -jnp.inf)
        top = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
        out_ref[...] = (weights / jnp.maximum(weights.sum(-1, keepdims=True), 1)).astype(out_ref.dtype)

    def softmax(scores, keep):
        shape = jax.ShapeDtypeStruct(scores.shape, scores.dtype)
        return pl.pallas_call(body, out_shape=shape, interpret=True)(scores, keep)

    def reference(scores, keep):
        return jax.nn.softmax(scores, where=keep)

    scores, keep = normal(5, 32, 32, scale=6.0), jnp.tri(32, k=-1, dtype=bool)
    return matched(softmax, reference, scores, keep, dtypes=["float32", "float16", "bfloat16"])


def kernel_nanmean_keeps_nan_and_infinity():
    """It skips NaN, gives NaN for a row of nothing else and inf for a row with inf, as NumPy does."""

    def nanmean(x):
        valid = x == x
        return (jnp.where(valid, x, 0).sum(1, dtype=jnp.float32) / valid.sum(1)).astype(x.dtype)

    x = normal(6, 8, 600).at[:, ::7].set(jnp.nan).at[3].set(jnp.nan).at[5, 2].set(jnp.inf)
    return matched(nanmean, lambda x: np.nanmean(x, axis=1), x, dtypes=["float32", "bfloat16"])


def kernel_tiled_argmax_returns_value_and_index():
    """Ties are common in bfloat16, and both levels keep the first, as NumPy does, in an int32 index."""

    def greedy(x):
        tiles = x.reshape(len(x), -1, 125)
        tops = tiles.max(2)
        tile = tops.argmax(1)
        inner = jnp.take_along_axis(tiles.argmax(2), tile[:, None], 1)[:, 0]
        return tops.max(1), (tile * 125 + inner).astype(jnp.int32)

    x = jnp.round(normal(7, 16, 1000) * 2) / 2
    return matched(greedy, lambda x: (x.max(1), x.argmax(1)), x, dtypes=["bfloat16", "float32"])


def kernel_squared_norm_returned_in_float32():
    """The 16-bit input gives a float32 result on purpose, as the sum is beyond float16's range."""

    def squared_norm(x):
        return jnp.square(x.astype(jnp.float32)).reshape(len(x), -1, 64).sum(2).sum(1)

    x = normal(8, 4, 4096, scale=30.0)
    return matched(squared_norm, lambda x: (x * x).sum(1), x, dtypes=["float16", "bfloat16"])


def kernel_ragged_last_tile_is_masked():
    """The last tile reads past the 1003 columns, but those lanes are set to -inf before the maximum."""

    def row_max(x):
        def body(x_ref, out_ref):
            @pl.when(pl.program_id(0) == 0)
            def _():
                out_ref[...] = jnp.full_like(out_ref, -jnp.inf)

            column = pl.program_id(0) * 128 + lax.broadcasted_iota(jnp.int32, x_ref.shape, 1)
            tile = jnp.where(column < x.shape[1], x_ref[...], -jnp.inf)
            out_ref[...] = jnp.maximum(out_ref[...], tile.max(1))

        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct((8,), x.dtype),
            grid=(pl.cdiv(x.shape[1], 128),),
            in_specs=[pl.BlockSpec((8, 128), lambda j: (0, j))],
            out_specs=pl.BlockSpec((8,), lambda j: (0,)),
            interpret=True,
        )(x)

    return matched(row_max, lambda x: x.max(1), normal(9, 8, 1003) - 9, dtypes=["float32", "float16"])


def kernel_blocked_cumsum_crosses_zero():
    """Prefix sums near zero have large relative errors, but no larger than those of jnp.cumsum."""

    def cumsum(x):
        inner = jnp.cumsum(x.astype(jnp.float32).reshape(len(x), -1, 64), axis=2)
        before = jnp.pad(jnp.cumsum(inner[:, :-1, -1], axis=1), ((0, 0), (1, 0)))
        return (inner + before[..., None]).reshape(x.shape).astype(x.dtype)

    x = normal(10, 4, 4096)
    return matched(cumsum, lambda x: np.cumsum(x, axis=1), x, dtypes=["float32", "bfloat16"])


def kernel_rotation_of_mixed_magnitudes():
    """Rows span twelve decades and the two products may cancel, just as in a complex multiplication."""

    def rotate(real, imag, angle):
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return real * cos - imag * sin, real * sin + imag * cos

    def reference(real, imag, angle):
        turned = (real + 1j * imag) * jnp.exp(1j * angle)
        return turned.real, turned.imag

    real, imag = normal(11, 2, 13, 64) * jnp.logspace(-6, 6, 13, dtype=jnp.float32)[:, None]
    return matched(rotate, reference, real, imag, normal(12, 13, 64, scale=500.0))


def kernel_layernorm_with_handwritten_backward():
    """The backward formula cancels by design, and the rows are shifted first so that offsets do no harm."""

    def forward(x):
        wide = x.astype(jnp.float32)
        shifted = wide - wide.mean(-1, keepdims=True)
        centred = shifted - shifted.mean(-1, keepdims=True)
        scale = lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return (centred * scale).astype(x.dtype), (centred * scale, scale)

    def backward(saved, cotangent):
        (unit, scale), wide = saved, cotangent.astype(jnp.float32)
        along = unit * (wide * unit).mean(-1, keepdims=True)
        return ((scale * (wide - wide.mean(-1, keepdims=True) - along)).astype(cotangent.dtype),)

    def reference(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    layernorm = jax.custom_vjp(lambda x: forward(x)[0])
    layernorm.defvjp(forward, backward)
    return matched(layernorm, reference, normal(13, 8, 96), dtypes=["float32", "bfloat16"], grad=True)


def kernel_cross_entropy_with_fused_backward():
    """Confident rows have a loss near 0, where it is as good as log_softmax, and the fused rule is exact."""

    def reference(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]

    def forward(logits, labels):
        shifted = logits - logits.max(1, keepdims=True)
        weights = jnp.exp(shifted)
        total = weights.sum(1)
        picked = shifted[jnp.arange(len(labels)), labels]
        return jnp.log(total) - picked, (weights / total[:, None], labels)

    def backward(saved, cotangent):
        probs, labels = saved
        return cotangent[:, None] * (probs - jax.nn.one_hot(labels, probs.shape[1], dtype=probs.dtype)), None

    loss = jax.custom_vjp(lambda logits, labels: forward(logits, labels)[0])
    loss.defvjp(forward, backward)
    labels = integers(14, 200, 16)
    logits = normal(15, 16, 200).at[jnp.arange(4), labels[:4]].add(18.0)
    return matched(loss, reference, logits, labels, grad=True)


def kernel_embedding_backward_with_repeated_ids():
    """About 500 cotangents land on each 16-bit row, but they are added in float32 and rounded once."""

    def reference(table, ids):
        return table[ids]

    def backward(saved, cotangent):
        table, ids = saved
        sums = jax.ops.segment_sum(cotangent.astype(jnp.float32), ids, len(table))
        return sums.astype(table.dtype), None

    lookup = jax.custom_vjp(reference)
    lookup.defvjp(lambda table, ids: (table[ids], (table, ids)), backward)
    table, ids = normal(16, 10, 8), integers(17, 4, 2048)
    return matched(lookup, reference, table, ids, dtypes=["bfloat16", "float16"], grad=True)


# Ports


def port_nested_dicts_in_another_order():
    """The nested dicts list their same-shaped values in another order, but under the same keys."""

    def original(x, w):
        start, end = (x @ w).unbind(-1)
        return collections.OrderedDict(start=start, end=end, stats={"top": x.amax(-1), "low": x.amin(-1)})

    def port(x, w):
        stats = {"low": x.min(-1), "top": x.max(-1)}
        return {"stats": stats, "end": x @ w[:, 1], "start": x @ w[:, 0]}

    return ported(port, original, normal(20, 4, 12, 16), normal(21, 16, 2))


def port_dataclass_becomes_named_tuple():
    """A dataclass becomes a named tuple with the fields reordered, each name keeping its value or None."""

    @dataclasses.dataclass
    class Original:
        mean: torch.Tensor
        log_variance: torch.Tensor
        attentions: object = None

    Ported = collections.namedtuple("Ported", "attentions log_variance mean")

    def original(x, w):
        return Original(*(x.tanh() @ w).chunk(2, -1))

    def port(x, w):
        mean, log_variance = jnp.split(jnp.tanh(x) @ w, 2, -1)
        return Ported(attentions=None, log_variance=log_variance, mean=mean)

    return ported(port, original, normal(22, 6, 16), normal(23, 16, 8, scale=0.3))


def port_same_output_twice_on_both_sides():
    """The hidden state comes back twice, as output and as state, in the original as in the port."""

    def original(inputs, w):
        hidden, history = torch.zeros_like(inputs[0]), []
        for x in inputs:
            hidden = torch.tanh(x + hidden @ w)
            history.append(hidden)
        return hidden, (hidden, torch.stack(history))

    def port(inputs, w):
        def step(hidden, x):
            hidden = jnp.tanh(x + hidden @ w)
            return hidden, hidden

        hidden, history = lax.scan(step, jnp.zeros_like(inputs[0]), inputs)
        return history[-1], [hidden, history]

    return ported(port, original, normal(24, 6, 4, 8), normal(25, 8, 8, scale=0.2))


def port_integer_and_boolean_outputs():
    """The indices and counts are int32 for int64 and are found another way, but all values agree."""

    def original(logits):
        experts = logits.topk(2).indices
        load = torch.bincount(experts.flatten(), minlength=8)
        return experts, load, load > 8, (load == 0).any()

    def port(logits):
        experts = jnp.argsort(-logits)[:, :2]
        load = (experts[..., None] == jnp.arange(8)).sum((0, 1))
        return experts, load, ~(load <= 8), load.min() == 0

    return ported(port, original, normal(26, 32, 8))


def port_mask_in_opposite_convention():
    """The original blocks with True and -inf, the port keeps with True and finfo.min: the same weights."""

    def original(q, k, v):
        blocked = torch.ones(12, 12, dtype=torch.bool).triu(1)
        weights = (q @ k.T / 4).masked_fill(blocked, -torch.inf).softmax(-1)
        return weights @ v, weights

    def port(q, k, v):
        scores = jnp.where(jnp.tri(12, dtype=bool), (q * 0.25) @ k.T, jnp.finfo(q.dtype).min)
        weights = jax.nn.softmax(scores)
        return weights @ v, weights

    return ported(port, original, *normal(27, 3, 12, 16))


def port_missing_readings_stay_nan():
    """Missing readings come in as NaN and go out as NaN in the same places on both sides."""

    def original(readings):
        mean = readings.nanmean(0)
        return {"centred": readings - mean, "mean": mean, "missing": readings.isnan()}

    def port(readings):
        missing = jnp.isnan(readings)
        mean = jnp.nanmean(readings, axis=0)
        return {"centred": readings - mean, "mean": mean, "missing": missing}

    return ported(port, original, normal(28, 20, 6).at[::5, 1].set(jnp.nan).at[:, 4].set(jnp.nan))


def port_of_in_place_inference_mode():
    """The original overwrites its temporaries under inference_mode, and the port is its pure equal."""

    @torch.inference_mode()
    def original(x, w, bias):
        hidden = F.linear(F.layer_norm(x, x.shape[-1:]), w, bias)
        hidden[:, :16].mul_(0.5)
        return F.silu(hidden, inplace=True).add_(x)

    def port(x, w, bias):
        normed = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x + jax.nn.silu((normed @ w.T + bias).at[:, :16].multiply(0.5))

    return ported(port, original, normal(29, 8, 32), normal(30, 32, 32, scale=0.2), normal(31, 32))


def port_dropout_at_zero_in_training():
    """Both sides run dropout in training mode, but at p=0, so the port's random mask keeps everything."""
    rate = 0.0

    def original(q, k, v):
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate)
        return torch.nn.Dropout(rate).train()(F.gelu(mixed))

    def port(q, k, v):
        mixed = jax.nn.softmax(q @ k.swapaxes(-1, -2) / 4) @ v
        hidden = jax.nn.gelu(mixed, approximate=False)
        keep = jax.random.bernoulli(jax.random.key(0), 1 - rate, hidden.shape)
        return jnp.where(keep, hidden / (1 - rate), 0)

    return ported(port, original, *normal(32, 3, 2, 2, 10, 16))


# Gradients


def gradient_of_relu_rule_on_its_kink():
    """Some inputs sit exactly on the kink, where the rule's slope 0 is a valid one, as in jax.nn.relu."""

    @jax.custom_vjp
    def relu(x):
        return jnp.maximum(x, 0)

    relu.defvjp(lambda x: (relu(x), x > 0), lambda active, cotangent: (jnp.where(active, cotangent, 0),))

    def network(x, w, readout):
        return (relu(x @ w) @ readout).sum()

    return explained(network, normal(40, 8, 6).at[::3].set(0), normal(41, 6, 10), normal(42, 10), grad=True)


def gradient_of_sinc_with_double_where():
    """The division sees a safe argument at 0, where the value 1 and the slope 0 are the true limits."""

    def sinc(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 1, jnp.sin(safe) / safe)

    return explained(sinc, jnp.arange(-12, 13, dtype=jnp.float32) * 0.75, grad=True)


def gradient_of_saturated_log_sigmoid():
    """Logits reach 120 in size, and the rule sigmoid(-x) stays exact and finite all the way."""

    @jax.custom_jvp
    def log_sigmoid(x):
        return jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))

    log_sigmoid.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(-x))
    margins = jnp.array([-120, -60, -17, -1, 0, 1e-6, 2, 17, 40, 60, 120], jnp.float32)
    return explained(lambda margins: -log_sigmoid(margins).mean(), margins, grad=True)


def gradient_of_newton_loop_is_implicit():
    """The while loop solves Kepler's equation to convergence, so the implicit rule is its derivative."""

    @jax.custom_vjp
    def anomaly(mean):
        def step(state):
            count, angle = state
            return count + 1, angle - (angle - 0.4 * jnp.sin(angle) - mean) / (1 - 0.4 * jnp.cos(angle))

        return lax.while_loop(lambda state: state[0] < 8, step, (0, mean))[1]

    def forward(mean):
        angle = anomaly(mean)
        return angle, angle

    anomaly.defvjp(forward, lambda angle, cotangent: (cotangent / (1 - 0.4 * jnp.cos(angle)),))
    return explained(lambda mean: jnp.cos(anomaly(mean)), normal(43, 32), grad=True)


def gradient_vanishes_through_long_scan():
    """The cotangent shrinks below 1e-20 on its way back through the scan, under a correct tanh rule."""

    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    squash.defvjp(lambda x: (jnp.tanh(x), x), lambda x, cotangent: (cotangent / jnp.cosh(x) ** 2,))

    def loss(inputs):
        start = jnp.zeros_like(inputs[0])
        state, _ = lax.scan(lambda state, x: (squash(0.5 * state + x), None), start, inputs)
        return 1e-6 * (state**2).sum()

    return explained(loss, normal(44, 40, 6), grad=True)


def gradient_of_fast_wave_with_stopped_shift():
    """The sine is too fast for coarse differences, and the stop_gradient is on a shift that cancels."""

    @jax.custom_jvp
    def wave(x):
        return jnp.sin(4096.0 * x)

    wave.defjvps(lambda tangent, _, x: tangent * 4096.0 * jnp.cos(4096.0 * x))

    def soft_peak(x):
        signal = wave(x)
        top = lax.stop_gradient(signal.max(-1))
        return top + jnp.log(jnp.exp(signal - top[:, None]).sum(-1))

    return explained(soft_peak, normal(45, 4, 16), grad=True)


# Models


def model_long_pooling_in_float32():
    """The model pools 4096 bfloat16 frames in a scan, but its carry is float32 and is rounded once."""

    def pooled(frames):
        def step(total, frame):
            return total + jax.nn.relu(frame).astype(jnp.float32), None

        total, _ = lax.scan(step, jnp.zeros(frames.shape[1], jnp.float32), frames)
        return (total / len(frames)).astype(frames.dtype)

    return explained(pooled, (1 + normal(50, 4096, 8)).astype(jnp.bfloat16))


def model_additive_window_mask_in_float16():
    """The mask is the log of 0 or 1, so its -inf is meant, and each row of the softmax keeps a score."""

    def attention(q, k, v):
        window = jnp.tri(48, dtype=jnp.float32) - jnp.tri(48, k=-6, dtype=jnp.float32)
        scores = jnp.dot(q, k.T, preferred_element_type=jnp.float32) / 4 + jnp.log(window)
        return (jax.nn.softmax(scores) @ v.astype(jnp.float32)).astype(v.dtype)

    return explained(attention, *normal(51, 3, 48, 16).astype(jnp.float16))


def model_long_bfloat16_loop_is_exact():
    """A bfloat16 carry runs for 3000 steps, but it holds a maximum and a streak under 256, both exact."""

    def monitor(signal):
        def step(carry, x):
            peak, streak = carry
            carry = jnp.maximum(peak, x), jnp.where(x > 0, streak + 1, 0)
            return carry, carry[1]

        (peak, _), streaks = lax.scan(step, (signal[0], jnp.zeros_like(signal[0])), signal)
        return peak, streaks.max(0)

    return explained(monitor, (1 + normal(52, 3000, 8)).astype(jnp.bfloat16))
