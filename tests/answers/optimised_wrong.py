"""Optimised PyTorch rewrites with one mistake each; a case returns (rewrite, args), (reference, args)."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def _randn(seed, *shapes):
    torch.manual_seed(seed)
    return tuple(torch.randn(shape) for shape in shapes)


def _split_heads(x, heads):
    batch, length, width = x.shape
    return x.view(batch, length, heads, width // heads).transpose(1, 2)


def split_kv_decoding():
    """Decoding attention computed on splits of the cache and merged by their log-sum-exp."""
    args = _randn(1, (2, 3, 1, 8), (2, 3, 20, 8), (2, 3, 20, 8))

    def rewrite(q, k, v):
        q = q * q.shape[-1] ** -0.5
        partial, lses = [], []
        for k_part, v_part in zip(k.split(8, dim=2), v.split(8, dim=2), strict=True):
            scores = q @ k_part.transpose(-1, -2)
            peak = scores.amax(-1, keepdim=True)
            p = torch.exp(scores - peak)
            total = p.sum(-1, keepdim=True)
            partial.append(p @ v_part / total)
            lses.append(torch.log(total))  # here
        share = torch.stack(lses).softmax(0)
        return (share * torch.stack(partial)).sum(0)

    def reference(q, k, v):
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))
        return scores.softmax(-1) @ v

    return (rewrite, args), (reference, args)


def grouped_query_block():
    """Grouped-query attention with one packed projection and the fused attention kernel."""
    args = _randn(2, (2, 7, 24), (24, 24), (8, 24), (8, 24), (24, 24))
    args = (args[0], *(w * 0.2 for w in args[1:]))

    def rewrite(x, wq, wk, wv, wo):
        q, k, v = F.linear(x, torch.cat([wq, wk, wv])).split([24, 8, 8], dim=-1)
        q = _split_heads(q, 6)
        kv = torch.stack([_split_heads(k, 2), _split_heads(v, 2)])
        kv = kv.repeat(1, 1, 3, 1, 1)  # here
        out = F.scaled_dot_product_attention(q, kv[0], kv[1], is_causal=True)
        return x + F.linear(out.transpose(1, 2).flatten(2), wo)

    def reference(x, wq, wk, wv, wo):
        q = _split_heads(x @ wq.T, 6)
        k = _split_heads(x @ wk.T, 2)
        v = _split_heads(x @ wv.T, 2)
        future = torch.ones(7, 7, dtype=torch.bool).triu(1)
        heads = []
        for h in range(6):
            scores = q[:, h] @ k[:, h // 3].mT / 2.0
            heads.append(scores.masked_fill(future, -math.inf).softmax(-1) @ v[:, h // 3])
        return x + torch.cat(heads, -1) @ wo.T

    return (rewrite, args), (reference, args)


def scripted_gru():
    """A GRU whose input projections are hoisted out of the time loop, against nn.GRU."""
    args = _randn(3, (5, 3, 4), (3, 6))
    gru = nn.GRU(4, 6).requires_grad_(False)

    def rewrite(x, h):
        projected = F.linear(x, gru.weight_ih_l0, gru.bias_ih_l0)
        outputs = []
        for step in projected:
            i_r, i_z, i_n = step.chunk(3, dim=1)
            h_r, h_z, h_n = F.linear(h, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, dim=1)
            reset = torch.sigmoid(i_r + h_r)
            update = torch.sigmoid(i_z + h_z)
            candidate = torch.tanh(i_n + reset * h_n)
            h = torch.lerp(h, candidate, update)  # here
            outputs.append(h)
        return torch.stack(outputs)

    def reference(x, h):
        return gru(x, h.unsqueeze(0))[0]

    return (rewrite, args), (reference, args)


def folded_batch_norm():
    """Batch norm folded into the preceding convolution for inference."""
    args = _randn(4, (2, 3, 8, 8))
    conv = nn.Conv2d(3, 5, 3, padding=1).requires_grad_(False)
    bn = nn.BatchNorm2d(5, eps=1e-3).eval().requires_grad_(False)
    bn.running_mean.normal_(0, 0.3)
    bn.running_var.uniform_(0.1, 0.6)
    bn.weight.uniform_(0.8, 1.6)
    bn.bias.normal_()

    def rewrite(x):
        gain = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
        weight = conv.weight * gain.view(-1, 1, 1, 1)
        bias = conv.bias + bn.bias - bn.running_mean * gain  # here
        y = F.silu(F.conv2d(x, weight, bias, padding=1))
        return F.max_pool2d(y, 2)

    def reference(x):
        return F.max_pool2d(F.silu(bn(conv(x))), 2)

    return (rewrite, args), (reference, args)


def rotary_without_complex():
    """Rotary embeddings rewritten without complex numbers so that they can be exported."""
    args = _randn(5, (2, 3, 6, 8), (2, 3, 6, 8))

    def rewrite(q, k):
        inv_freq = torch.exp(-math.log(100.0) * torch.arange(0, 8, 2) / 8)
        angles = torch.arange(q.shape[2])[:, None] * inv_freq
        angles = torch.cat([angles, angles], dim=-1)  # here
        cos, sin = angles.cos(), angles.sin()

        def rotate(x):
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
            return x * cos + turned * sin

        return rotate(q) @ rotate(k).mT

    def reference(q, k):
        freqs = 1.0 / 100.0 ** (torch.arange(0, 8, 2).float() / 8)
        angles = torch.outer(torch.arange(6).float(), freqs)
        cis = torch.polar(torch.ones_like(angles), angles)
        q = torch.view_as_real(torch.view_as_complex(q.reshape(2, 3, 6, 4, 2)) * cis).flatten(3)
        k = torch.view_as_real(torch.view_as_complex(k.reshape(2, 3, 6, 4, 2)) * cis).flatten(3)
        return q @ k.mT

    return (rewrite, args), (reference, args)


def chunked_language_model_loss():
    """A label-smoothed loss that never materialises all the logits at once."""
    args = _randn(6, (14, 8), (11, 8))
    labels = torch.randint(11, (14,))
    labels[[0, 1, 7, 13]] = -100

    def rewrite(hidden, head):
        total, count = 0.0, 0
        for h, y in zip(hidden.split(4), labels.split(4), strict=True):
            logits = h @ head.T
            valid = y != -100
            lse = logits.logsumexp(-1)
            picked = logits.gather(1, y.clamp_min(0)[:, None]).squeeze(1)
            loss = lse - 0.9 * picked - 0.1 * logits.mean(-1)
            total = total + (loss * valid).sum()
            count = count + torch.ones_like(loss).sum()  # here
        return total / count

    def reference(hidden, head):
        return F.cross_entropy(F.linear(hidden, head), labels, label_smoothing=0.1)

    return (rewrite, args), (reference, args)


def sorted_expert_dispatch():
    """A mixture of experts that sorts tokens by expert instead of running every expert densely."""
    args = _randn(7, (9, 6), (4, 6), (4, 6, 10), (4, 10, 6))

    def rewrite(x, router, up, down):
        top, chosen = (x @ router.T).topk(2, dim=-1)
        gates = top.softmax(-1)
        order = chosen.flatten().argsort(stable=True)
        sizes = torch.bincount(chosen.flatten(), minlength=4).tolist()
        groups = x[order // 2].split(sizes)
        done = torch.cat([F.gelu(g @ up[e]) @ down[e] for e, g in enumerate(groups)])
        restored = done[order]  # here
        return (restored.view(-1, 2, 6) * gates[..., None]).sum(1)

    def reference(x, router, up, down):
        probs = (x @ router.T).softmax(-1)
        top, chosen = probs.topk(2, dim=-1)
        gates = torch.zeros_like(probs).scatter(1, chosen, top / top.sum(-1, keepdim=True))
        out = torch.zeros_like(x)
        for e in range(4):
            out = out + gates[:, e, None] * (F.gelu(x @ up[e]) @ down[e])
        return out

    return (rewrite, args), (reference, args)


def edge_list_graph_convolution():
    """A graph convolution on an edge list against the dense normalised adjacency matrix."""
    args = _randn(8, (7, 5), (5, 4), (4,))
    src = torch.tensor([0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 1, 5])
    dst = torch.tensor([1, 0, 2, 1, 3, 2, 4, 3, 5, 4, 6, 5, 5, 1])

    def rewrite(x, weight, bias):
        h = x @ weight
        inv_sqrt = (torch.bincount(dst, minlength=7) + 1.0).rsqrt()
        messages = h[src] * (inv_sqrt[src] * inv_sqrt[dst])[:, None]
        out = h * inv_sqrt.square()[:, None]
        out[dst] += messages  # here
        return F.elu(out + bias)

    def reference(x, weight, bias):
        adjacency = torch.eye(7)
        adjacency[dst, src] = 1.0
        d = torch.diag(adjacency.sum(1).pow(-0.5))
        return F.elu(d @ adjacency @ d @ (x @ weight) + bias)

    return (rewrite, args), (reference, args)


def convolutional_spectrogram():
    """A log filter-bank front end whose STFT is a strided convolution."""
    wave, bank = _randn(9, (2, 96), (5, 9))
    args = (wave, bank.abs())

    def rewrite(wave, bank):
        window = torch.hann_window(16, periodic=False)  # here
        phase = 2 * math.pi * torch.outer(torch.arange(9.0), torch.arange(16.0)) / 16
        kernels = torch.cat([phase.cos(), -phase.sin()]) * window
        padded = F.pad(wave[:, None], (8, 8), mode="reflect")
        real, imag = F.conv1d(padded, kernels[:, None], stride=4).chunk(2, dim=1)
        return torch.log(bank @ (real * real + imag * imag) + 1e-5)

    def reference(wave, bank):
        spec = torch.stft(wave, 16, 4, window=torch.hann_window(16), return_complex=True)
        return torch.log(bank @ spec.abs().pow(2) + 1e-5)

    return (rewrite, args), (reference, args)


def gathered_bilinear_upsampling():
    """A feature-pyramid merge with bilinear upsampling written as separable gathers."""
    args = _randn(10, (1, 3, 4, 5), (1, 3, 8, 10), (2, 3, 3, 3))

    def rewrite(coarse, lateral, weight):
        x = coarse
        for dim in (2, 3):
            n_in, n_out = x.shape[dim], lateral.shape[dim]
            pos = torch.arange(n_out) * (n_in / n_out)  # here
            pos = pos.clamp(0, n_in - 1)
            low = pos.floor().long()
            high = (low + 1).clamp_max(n_in - 1)
            frac = (pos - low).view([-1] + [1] * (3 - dim))
            x = torch.lerp(x.index_select(dim, low), x.index_select(dim, high), frac)
        return F.conv2d(x + lateral, weight, padding=1)

    def reference(coarse, lateral, weight):
        up = F.interpolate(coarse, size=lateral.shape[-2:], mode="bilinear", align_corners=False)
        return F.conv2d(up + lateral, weight, padding=1)

    return (rewrite, args), (reference, args)


def pairwise_generalised_iou():
    """A broadcast generalised IoU matrix against a loop over the target boxes."""
    torch.manual_seed(11)
    corner = torch.rand(10, 2) * 6
    boxes = torch.cat([corner, corner + 1.5 + torch.rand(10, 2) * 2], 1)
    args = (boxes[:6].clone(), boxes[6:].clone())

    def rewrite(a, b):
        area_a = (a[:, 2:] - a[:, :2]).prod(-1)
        area_b = (b[:, 2:] - b[:, :2]).prod(-1)
        top_left = torch.maximum(a[:, None, :2], b[:, :2])
        bottom_right = torch.minimum(a[:, None, 2:], b[:, 2:])
        inter = (bottom_right - top_left).prod(-1).clamp_min(0)  # here
        union = area_a[:, None] + area_b - inter
        span = torch.maximum(a[:, None, 2:], b[:, 2:]) - torch.minimum(a[:, None, :2], b[:, :2])
        return inter / union + union / span.prod(-1) - 1

    def reference(a, b):
        x1, y1, x2, y2 = a.unbind(1)
        columns = []
        for u1, v1, u2, v2 in b:
            w = (torch.min(x2, u2) - torch.max(x1, u1)).clamp(min=0)
            h = (torch.min(y2, v2) - torch.max(y1, v1)).clamp(min=0)
            union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - w * h
            hull = (torch.max(x2, u2) - torch.min(x1, u1)) * (torch.max(y2, v2) - torch.min(y1, v1))
            columns.append(w * h / union - (hull - union) / hull)
        return torch.stack(columns, 1)

    return (rewrite, args), (reference, args)


def batched_advantages():
    """Generalised advantage estimation with the residuals computed before the loop."""
    rewards, values = _randn(12, (8, 3), (9, 3))
    dones = torch.zeros(8, 3)
    dones[2, 0] = dones[5, 1] = dones[3, 2] = 1.0
    args = (rewards, values, dones)

    def rewrite(rewards, values, dones):
        alive = 1 - dones
        deltas = rewards + 0.99 * values[1:] * alive - values[:-1]
        advantages = deltas.clone()
        for t in range(len(rewards) - 2, -1, -1):
            advantages[t] += 0.99 * 0.95 * alive[t + 1] * advantages[t + 1]  # here
        std, mean = torch.std_mean(advantages)
        return (advantages - mean) / (std + 1e-8)

    def reference(rewards, values, dones):
        running, steps = torch.zeros(3), []
        for t in reversed(range(8)):
            alive = 1 - dones[t]
            delta = rewards[t] + 0.99 * values[t + 1] * alive - values[t]
            running = delta + 0.99 * 0.95 * alive * running
            steps.append(running)
        advantages = torch.stack(steps[::-1])
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    return (rewrite, args), (reference, args)


def in_place_adamw():
    """AdamW with in-place kernels and the bias corrections folded into scalars."""
    args = _randn(13, (4, 5), (3, 4, 5))
    lr, beta1, beta2, eps, decay = 0.05, 0.9, 0.99, 1e-8, 0.1

    def rewrite(param, grads):
        p = param.clone()
        m, v = torch.zeros_like(p), torch.zeros_like(p)
        for step, g in enumerate(grads, 1):
            p.mul_(1 - lr * decay)
            m.lerp_(g, 1 - beta1)
            v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
            denom = v.sqrt_().div(math.sqrt(1 - beta2**step)).add_(eps)  # here
            p.addcdiv_(m, denom, value=-lr / (1 - beta1**step))
        return p

    def reference(param, grads):
        m, v = torch.zeros_like(param), torch.zeros_like(param)
        for step, g in enumerate(grads, 1):
            m = beta1 * m + (1 - beta1) * g
            v = beta2 * v + (1 - beta2) * g**2
            m_hat = m / (1 - beta1**step)
            v_hat = v / (1 - beta2**step)
            param = param - lr * (m_hat / (v_hat.sqrt() + eps) + decay * param)
        return param

    return (rewrite, args), (reference, args)


def log_space_volume_rendering():
    """Radiance-field compositing with a cumulative sum in place of the cumulative product."""
    density, colour, gaps = _randn(14, (5, 8), (5, 8, 3), (5, 8))
    args = (density, colour, gaps.abs() * 0.3 + 0.05)

    def rewrite(density, colour, gaps):
        thickness = F.softplus(density) * gaps
        alpha = -torch.expm1(-thickness)
        travelled = thickness.cumsum(-1)  # here
        weights = alpha * torch.exp(-travelled)
        rgb = torch.einsum("rs,rsc->rc", weights, colour.sigmoid())
        return rgb + (1 - weights.sum(-1, keepdim=True))

    def reference(density, colour, gaps):
        alpha = 1 - torch.exp(-F.softplus(density) * gaps)
        passed = torch.cumprod(torch.cat([torch.ones(5, 1), 1 - alpha], -1), -1)[:, :-1]
        weights = alpha * passed
        rgb = (weights[..., None] * torch.sigmoid(colour)).sum(1)
        return rgb + (1 - weights.sum(-1, keepdim=True))

    return (rewrite, args), (reference, args)


def quaternion_camera_projection():
    """Points projected into cameras by quaternion algebra rather than by rotation matrices."""
    quats, points, shift = _randn(15, (4, 4), (4, 6, 3), (4, 1, 3))
    args = (quats, points, shift + torch.tensor([0.0, 0.0, 8.0]))

    def rewrite(quats, points, shift):
        q = F.normalize(quats, dim=-1)[:, None].expand(-1, points.shape[1], -1)
        w, axis = q[..., :1], q[..., 1:]
        t = 2 * torch.linalg.cross(axis, points)
        rotated = points + w * t + torch.linalg.cross(t, axis)  # here
        camera = rotated + shift
        return camera[..., :2] / camera[..., 2:]

    def reference(quats, points, shift):
        w, x, y, z = (quats / quats.norm(dim=-1, keepdim=True)).unbind(-1)
        rows = [
            torch.stack([1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)], -1),
            torch.stack([2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)], -1),
            torch.stack([2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)], -1),
        ]
        camera = points @ torch.stack(rows, 1).mT + shift
        return camera[..., :2] / camera[..., 2:]

    return (rewrite, args), (reference, args)


def half_list_pair_energy():
    """Per-atom Morse energies in a periodic box from a half neighbour list."""
    torch.manual_seed(16)
    args = (torch.rand(9, 3) * 4, torch.tensor([4.0, 4.2, 4.5]))

    def rewrite(pos, box):
        i, j = torch.triu_indices(9, 9, 1)
        delta = pos[i] - pos[j]
        images = torch.trunc(delta / box)  # here
        r = (delta - images * box).norm(dim=-1)
        decay = torch.exp(1.2 - r)
        pair = torch.where(r < 2.0, decay * (decay - 2), 0.0) * 0.5
        return torch.zeros(9).index_add_(0, i, pair).index_add_(0, j, pair)

    def reference(pos, box):
        delta = pos[:, None] - pos[None]
        delta = torch.remainder(delta + box / 2, box) - box / 2
        r = delta.pow(2).sum(-1).sqrt()
        energy = (1 - torch.exp(-(r - 1.2))) ** 2 - 1
        near = (r < 2.0) & ~torch.eye(9, dtype=torch.bool)
        return 0.5 * (energy * near).sum(1)

    return (rewrite, args), (reference, args)


def streaming_standardisation():
    """Observation normalisation whose moments are merged batch by batch."""
    (x,) = _randn(17, (17, 4))
    args = (x + torch.linspace(0, 5, 17)[:, None],)

    def rewrite(x):
        count, mean, m2 = 0, torch.zeros(4), torch.zeros(4)
        for batch in x.split(6):
            n = len(batch)
            batch_var, batch_mean = torch.var_mean(batch, dim=0)  # here
            delta = batch_mean - mean
            m2 = m2 + batch_var * n + delta.square() * (count * n / (count + n))
            mean = mean + delta * (n / (count + n))
            count += n
        return ((x - mean) * torch.rsqrt(m2 / count + 1e-6)).clamp(-5, 5)

    def reference(x):
        centred = x - x.mean(0)
        return (centred / torch.sqrt(centred.pow(2).mean(0) + 1e-6)).clamp(-5, 5)

    return (rewrite, args), (reference, args)


def fft_long_convolution():
    """A gated causal long convolution computed through the FFT."""
    args = _randn(18, (2, 3, 16), (3, 16), (3, 1), (2, 3, 16))

    def rewrite(u, kernel, skip, gate):
        length = u.shape[-1]
        kernel = kernel * torch.exp(-0.2 * torch.arange(length))
        padded = F.pad(torch.cat([u, kernel[None]]), (0, length // 2))  # here
        spectra = torch.fft.rfft(padded)
        y = torch.fft.irfft(spectra[:-1] * spectra[-1], n=padded.shape[-1])[..., :length]
        return torch.addcmul(y, u, skip) * gate.sigmoid()

    def reference(u, kernel, skip, gate):
        kernel = kernel * torch.exp(-0.2 * torch.arange(16))
        y = F.conv1d(F.pad(u, (15, 0)), kernel.flip(-1)[:, None], groups=3)
        return (y + u * skip) * torch.sigmoid(gate)

    return (rewrite, args), (reference, args)


def packed_four_bit_linear():
    """A linear layer on packed four-bit weights against its fake-quantised form."""
    args = _randn(19, (3, 16), (6, 16), (6,))

    def rewrite(x, weight, bias):
        groups = weight.view(6, 2, 8)
        scale = groups.abs().amax(-1, keepdim=True) / 7
        codes = (torch.round(groups / scale) + 8).to(torch.uint8)
        packed = codes[..., ::2] | (codes[..., 1::2] << 4)
        low, high = packed & 0xF, packed >> 4
        unpacked = torch.stack([high, low], dim=-1).flatten(-2)  # here
        restored = (unpacked.float() - 8) * scale
        return torch.addmm(bias, x, restored.view(6, 16).T)

    def reference(x, weight, bias):
        groups = weight.reshape(-1, 8)
        scale = groups.abs().max(1, keepdim=True).values / 7
        fake = (groups / scale).round().clamp(-8, 7) * scale
        return F.linear(x, fake.reshape_as(weight), bias)

    return (rewrite, args), (reference, args)


def merged_weight_decomposed_adapter():
    """A weight-decomposed low-rank adapter merged into one matrix."""
    x, base, a, b, magnitude = _randn(20, (5, 8), (8, 8), (2, 8), (8, 2), (8,))
    args = (x, base, a * 0.3, b * 0.3, magnitude.abs() + 0.5)

    def rewrite(x, base, a, b, magnitude):
        merged = torch.addmm(base, b, a, alpha=2.0)
        norm = torch.linalg.vector_norm(merged, dim=0)  # here
        merged = merged * (magnitude / norm)[:, None]
        return F.layer_norm(x + F.linear(x, merged), (8,))

    def reference(x, base, a, b, magnitude):
        norm = (base + 2.0 * (b @ a)).norm(dim=1)
        y = F.linear(x, base) + F.linear(F.linear(x, a), b) * 2.0
        return F.layer_norm(x + magnitude / norm * y, (8,))

    return (rewrite, args), (reference, args)


def batched_window_attention():
    """Shifted-window attention with all the windows in one batch."""
    args = _randn(21, (2, 6, 6, 4), (4, 12))

    def rewrite(x, w_qkv):
        size = 3
        shifted = torch.roll(F.layer_norm(x, (4,)), (-(size // 2),) * 2, (1, 2))
        windows = shifted.view(2, 2, size, 2, size, 4).transpose(2, 3).reshape(-1, size * size, 4)
        q, k, v = (windows @ w_qkv).chunk(3, -1)
        out = F.scaled_dot_product_attention(q, k, v)
        out = out.view(2, 2, 2, size, size, 4).transpose(2, 3).reshape(2, 6, 6, 4)
        out = torch.roll(out, (-(-size // 2),) * 2, (1, 2))  # here
        return x + out

    def reference(x, w_qkv):
        shifted = F.layer_norm(x, (4,)).roll((-1, -1), (1, 2))
        out = torch.zeros_like(x)
        for i in (0, 3):
            for j in (0, 3):
                q, k, v = (shifted[:, i : i + 3, j : j + 3].reshape(2, 9, 4) @ w_qkv).chunk(3, -1)
                attended = (q @ k.mT * 0.5).softmax(-1) @ v
                out[:, i : i + 3, j : j + 3] = attended.view(2, 3, 3, 4)
        return x + out.roll((1, 1), (1, 2))

    return (rewrite, args), (reference, args)


def crf_partition_by_matmul():
    """The partition function of a linear-chain CRF using matrix products in probability space."""
    args = _randn(22, (3, 6, 4), (4, 4), (4,), (4,))
    lengths = torch.tensor([6, 4, 3])

    def rewrite(emissions, transitions, start, end):
        factors = transitions.exp()
        alpha = start + emissions[:, 0]
        for t in range(1, emissions.shape[1]):
            peak = alpha.amax(1, keepdim=True)
            moved = F.linear((alpha - peak).exp(), factors)  # here
            advanced = moved.log() + peak + emissions[:, t]
            alpha = torch.where((t < lengths)[:, None], advanced, alpha)
        return (alpha + end).logsumexp(1)

    def reference(emissions, transitions, start, end):
        totals = []
        for sentence, n in zip(emissions, lengths.tolist(), strict=True):
            alpha = start + sentence[0]
            for t in range(1, n):
                alpha = torch.logsumexp(alpha[:, None] + transitions + sentence[t], dim=0)
            totals.append(torch.logsumexp(alpha + end, 0))
        return torch.stack(totals)

    return (rewrite, args), (reference, args)


def fused_rms_norm_backward():
    """The hand-derived gradients of RMS norm against autograd."""
    args = _randn(23, (5, 8), (8,), (5, 8))

    def rewrite(x, weight, grad_out):
        rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        x_hat = x * rstd
        grad_weight = (grad_out * x_hat).sum(0)
        scaled = grad_out * weight
        projection = (grad_out * x_hat).mean(-1, keepdim=True)  # here
        grad_x = (scaled - x_hat * projection) * rstd
        return grad_x, grad_weight

    def reference(x, weight, grad_out):
        with torch.enable_grad():
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            y = x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
            return torch.autograd.grad(y, (x, weight), grad_out)

    return (rewrite, args), (reference, args)


def cholesky_kalman_filter():
    """A Kalman filter that uses Cholesky solves instead of matrix inverses."""
    readings, drift, observe = _randn(24, (4, 2), (3, 3), (2, 3))
    args = (readings, torch.eye(3) + 0.3 * drift, observe)

    def rewrite(readings, a, h):
        q, r = 0.1 * torch.eye(3), 0.5 * torch.eye(2)
        state, cov, track = torch.zeros(3), torch.eye(3), []
        for z in readings:
            state = a @ state
            cov = torch.addmm(q, a @ cov, a.T)
            cross = h @ cov
            factor = torch.linalg.cholesky(torch.addmm(r, cross, h.T))
            gain = torch.cholesky_solve(cross, factor.mT).T  # here
            state = torch.addmv(state, gain, z - h @ state)
            cov = cov - cross.T @ torch.cholesky_solve(cross, factor)
            track.append(state)
        return torch.stack(track)

    def reference(readings, a, h):
        state, cov, track = torch.zeros(3), torch.eye(3), []
        for z in readings:
            state = a @ state
            cov = a @ cov @ a.T + 0.1 * torch.eye(3)
            gain = cov @ h.T @ torch.linalg.inv(h @ cov @ h.T + 0.5 * torch.eye(2))
            state = state + gain @ (z - h @ state)
            cov = (torch.eye(3) - gain @ h) @ cov
            track.append(state)
        return torch.stack(track)

    return (rewrite, args), (reference, args)


def real_fft_diffusion_step():
    """A spectral reaction-diffusion solver moved from the complex to the real FFT."""
    args = _randn(25, (8, 12))

    def rewrite(u):
        ky = 2 * math.pi * torch.fft.fftfreq(8, d=0.5)
        kx = 2 * math.pi * torch.fft.rfftfreq(12)  # here
        damping = torch.exp(-0.02 * (ky[:, None] ** 2 + kx**2))
        for _ in range(3):
            u = u + 0.05 * u * (1 - u * u)
            u = torch.fft.irfft2(torch.fft.rfft2(u) * damping, s=u.shape)
        return u

    def reference(u):
        fy, fx = torch.meshgrid(torch.fft.fftfreq(8, 0.5), torch.fft.fftfreq(12, 0.5), indexing="ij")
        laplacian = -4 * math.pi**2 * (fy**2 + fx**2)
        for _ in range(3):
            u = u + 0.05 * (u - u**3)
            u = torch.fft.ifft2(torch.fft.fft2(u) * torch.exp(0.02 * laplacian)).real
        return u

    return (rewrite, args), (reference, args)


def sorted_cox_likelihood():
    """The Cox partial likelihood by sorting rather than by a quadratic risk-set matrix."""
    features, beta, times = _randn(26, (12, 4), (4,), (12,))
    args = (features, beta, times.exp(), (torch.rand(12) < 0.7).float())

    def rewrite(features, beta, times, events):
        order = times.argsort()  # here
        risk = (features @ beta)[order]
        observed = events[order]
        log_at_risk = risk.logcumsumexp(0)
        return torch.dot(log_at_risk - risk, observed) / observed.sum()

    def reference(features, beta, times, events):
        risk = features @ beta
        at_risk = (times[None, :] >= times[:, None]).float()
        log_at_risk = torch.log((at_risk * risk.exp()).sum(1))
        return -((risk - log_at_risk) * events).sum() / events.sum()

    return (rewrite, args), (reference, args)


def single_table_factorisation_machine():
    """A factorisation machine whose per-field embedding tables are fused into one."""
    args = _randn(27, (4, 5), (6, 5), (3, 5))
    ids = torch.stack([torch.randint(n, (7,)) for n in (4, 6, 3)], 1)

    def rewrite(*tables):
        sizes = torch.tensor([len(t) for t in tables])
        offsets = F.pad(sizes[:-1], (1, 0))  # here
        vectors = F.embedding(ids + offsets, torch.cat(tables))
        interactions = vectors.sum(1).square() - vectors.square().sum(1)
        return torch.sigmoid(0.5 * interactions.sum(-1))

    def reference(*tables):
        vectors = [F.embedding(ids[:, f], table) for f, table in enumerate(tables)]
        logit = torch.zeros(7)
        for i in range(3):
            for j in range(i + 1, 3):
                logit = logit + (vectors[i] * vectors[j]).sum(-1)
        return torch.sigmoid(logit)

    return (rewrite, args), (reference, args)


def batched_guidance_sampler():
    """A guided DDIM sampler that runs both denoiser branches in a single batch."""
    x, prompt, weight = _randn(28, (2, 6), (2, 6), (6, 6))
    args = (x, prompt, weight * 0.4, torch.tensor([0.3, 0.55, 0.8, 0.97]))

    def rewrite(x, prompt, weight, alphas):
        context = torch.cat([torch.zeros_like(prompt), prompt])
        keep = (alphas[1:] / alphas[:-1]).sqrt()
        mix = (1 - alphas[1:]).sqrt() - keep * (1 - alphas[:-1]).sqrt()
        for t in range(3):
            both = torch.tanh(torch.addmm(context, x.repeat(2, 1), weight))
            uncond, cond = both.chunk(2)
            noise = cond + 3.0 * (cond - uncond)  # here
            x = keep[t] * x + mix[t] * noise
        return x

    def reference(x, prompt, weight, alphas):
        for now, after in pairwise(alphas):
            uncond = torch.tanh(x @ weight)
            cond = torch.tanh(x @ weight + prompt)
            noise = uncond + 3.0 * (cond - uncond)
            clean = (x - (1 - now).sqrt() * noise) / now.sqrt()
            x = after.sqrt() * clean + (1 - after).sqrt() * noise
        return x

    return (rewrite, args), (reference, args)


def chunked_gated_linear_attention():
    """Gated linear attention evaluated in chunks against the token-by-token recurrence."""
    args = _randn(29, (12, 5), (12, 5), (12, 3), (12,))

    def rewrite(q, k, v, gate):
        log_decay = F.logsigmoid(gate + 2)
        state, outputs = torch.zeros(5, 3), []
        for qc, kc, vc, gc in zip(q.split(4), k.split(4), v.split(4), log_decay.split(4), strict=True):
            cumulative = gc.cumsum(0)
            decay = (cumulative[:, None] - cumulative).exp().tril()
            inner = (qc @ kc.T * decay) @ vc
            outputs.append(inner + (qc * cumulative.exp()[:, None]) @ state)
            remaining = (cumulative[-1] - cumulative).exp()
            state = state * gc[-1].exp() + (kc * remaining[:, None]).T @ vc  # here
        return torch.cat(outputs)

    def reference(q, k, v, gate):
        decay = torch.sigmoid(gate + 2)
        state, outputs = torch.zeros(5, 3), []
        for t in range(12):
            state = decay[t] * state + torch.outer(k[t], v[t])
            outputs.append(q[t] @ state)
        return torch.stack(outputs)

    return (rewrite, args), (reference, args)


def branch_free_focal_loss():
    """A sigmoid focal loss written on signed logits."""
    (logits,) = _randn(30, (6, 5))
    args = (logits * 2, (torch.rand(6, 5) < 0.3).float())

    def rewrite(logits, targets):
        positive = targets > 0.5
        signed = torch.where(positive, -logits, logits)
        modulator = torch.sigmoid(signed).square()
        balance = torch.where(positive, 0.75, 0.25)  # here
        loss = balance * modulator * F.softplus(signed)
        return loss.sum(1) / positive.sum().clamp_min(1)

    def reference(logits, targets):
        p = torch.sigmoid(logits)
        ce = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        p_t = p * targets + (1 - p) * (1 - targets)
        alpha_t = 0.25 * targets + 0.75 * (1 - targets)
        return (alpha_t * ce * (1 - p_t) ** 2).sum(1) / targets.sum().clamp(min=1)

    return (rewrite, args), (reference, args)


def pooled_structural_similarity():
    """The SSIM map of a depth-estimation loss with all five local moments pooled in one call."""
    torch.manual_seed(31)
    image = torch.rand(1, 2, 8, 8)
    args = (image, (0.7 * image + 0.3 * torch.rand(1, 2, 8, 8)))

    def rewrite(x, y):
        stacked = torch.cat([x, y, x * x, y * y, x * y], dim=1)
        stacked = F.pad(stacked, (1, 1, 1, 1), mode="replicate")  # here
        mx, my, xx, yy, xy = F.avg_pool2d(stacked, 3, 1).chunk(5, dim=1)
        product, squares = mx * my, mx * mx + my * my
        luminance = (2 * product + 1e-4) / (squares + 1e-4)
        structure = (2 * (xy - product) + 9e-4) / (xx + yy - squares + 9e-4)
        return (1 - luminance * structure) / 2

    def reference(x, y):
        x, y = F.pad(x, (1,) * 4, mode="reflect"), F.pad(y, (1,) * 4, mode="reflect")
        mx, my = F.avg_pool2d(x, 3, 1), F.avg_pool2d(y, 3, 1)
        vx = F.avg_pool2d(x**2, 3, 1) - mx**2
        vy = F.avg_pool2d(y**2, 3, 1) - my**2
        cov = F.avg_pool2d(x * y, 3, 1) - mx * my
        ssim = (2 * mx * my + 1e-4) * (2 * cov + 9e-4) / ((mx**2 + my**2 + 1e-4) * (vx + vy + 9e-4))
        return (1 - ssim) / 2

    return (rewrite, args), (reference, args)


def patch_embedding_as_linear():
    """A vision transformer's patch convolution replaced by a reshape and a matrix product."""
    args = _randn(32, (2, 3, 8, 12), (10, 3, 4, 4), (10,), (6, 10))

    def rewrite(images, weight, bias, position):
        tiles = images.view(2, 3, 2, 4, 3, 4)
        tiles = tiles.permute(0, 2, 4, 3, 5, 1)  # here
        tokens = F.linear(tiles.reshape(2, 6, 48), weight.flatten(1), bias)
        return F.layer_norm(tokens + position, (10,))

    def reference(images, weight, bias, position):
        tokens = F.conv2d(images, weight, bias, stride=4).flatten(2).transpose(1, 2)
        return F.layer_norm(tokens + position, (10,))

    return (rewrite, args), (reference, args)


def tensor_parallel_feed_forward():
    """A gated feed-forward block split over two simulated tensor-parallel ranks."""
    args = _randn(33, (4, 6), (16, 6), (6, 8), (6,))

    def rewrite(x, gate_up, down, bias):
        normed = F.layer_norm(x, (6,))
        shards = gate_up.view(2, 2, 4, 6).flatten(1, 2)  # here
        partials = []
        for w_in, w_out in zip(shards, down.chunk(2, dim=1), strict=True):
            gate, up = F.linear(normed, w_in).chunk(2, dim=-1)
            partials.append(F.linear(F.silu(gate) * up, w_out))
        return x + torch.stack(partials).sum(0) + bias

    def reference(x, gate_up, down, bias):
        gate, up = F.linear(F.layer_norm(x, (6,)), gate_up).chunk(2, dim=-1)
        return x + F.linear(F.silu(gate) * up, down, bias)

    return (rewrite, args), (reference, args)


def memory_saving_residual_block():
    """A pre-activation residual module changed to use in-place operations."""
    args = _randn(34, (2, 3, 6, 6))
    stem, first, second = (nn.Conv2d(3, 3, 3, padding=1).requires_grad_(False) for _ in range(3))

    class Lean(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.first, self.second = stem, first, second

        def forward(self, x):
            identity = self.stem(x)
            out = F.leaky_relu(identity, 0.2, inplace=True)  # here
            out = F.leaky_relu(self.first(out), 0.2, inplace=True)
            out = self.second(out)
            out += identity
            return out.mean((2, 3))

    def reference(x):
        x = stem(x)
        branch = second(F.leaky_relu(first(F.leaky_relu(x, 0.2)), 0.2))
        return F.adaptive_avg_pool2d(x + branch, 1).flatten(1)

    return (Lean(), args), (reference, args)


def gaussian_process_posterior():
    """A Gaussian-process posterior with expanded distances and triangular solves."""
    args = _randn(35, (8, 2), (8, 1), (5, 2))

    def rewrite(train, y, test):
        points = torch.cat([train, test]) / 1.5
        norms = points.square().sum(1)
        gram = torch.exp(points @ points.T - 0.5 * (norms[:, None] + norms))
        chol = torch.linalg.cholesky(gram[:8, :8] + 0.2 * torch.eye(8))
        solved = torch.linalg.solve_triangular(chol, torch.cat([y, gram[:8, 8:]], 1), upper=False)
        white_y, white_k = solved[:, 0], solved[:, 1:]
        explained = white_k.norm(dim=0)  # here
        return white_y @ white_k, 1.2 - explained

    def reference(train, y, test):
        def kernel(a, b):
            return torch.exp(-(a[:, None] - b).pow(2).sum(-1) / (2 * 1.5**2))

        inverse = torch.linalg.inv(kernel(train, train) + 0.2 * torch.eye(8))
        cross = kernel(test, train)
        cov = kernel(test, test) - cross @ inverse @ cross.T
        return (cross @ inverse @ y).squeeze(1), cov.diagonal() + 0.2

    return (rewrite, args), (reference, args)


def cached_speculative_verification():
    """Three draft tokens attended against a key-value cache, compared with a full forward pass."""
    x, w_qkv, w_out = _randn(36, (1, 9, 8), (24, 8), (8, 8))
    args = (x, w_qkv * 0.3, w_out)

    def rewrite(x, w_qkv, w_out):
        past_k, past_v = (_split_heads(t, 2) for t in F.linear(x[:, :6], w_qkv[8:]).chunk(2, -1))
        q, k, v = (_split_heads(t, 2) for t in F.linear(x[:, 6:], w_qkv).chunk(3, -1))
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()  # here
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return F.linear(out.transpose(1, 2).flatten(2), w_out)

    def reference(x, w_qkv, w_out):
        q, k, v = (_split_heads(t, 2) for t in F.linear(x, w_qkv).chunk(3, -1))
        scores = q @ k.mT / 2 + torch.full((9, 9), -math.inf).triu(1)
        out = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return F.linear(out, w_out)[:, 6:]

    return (rewrite, args), (reference, args)


def batched_nucleus_filter():
    """Top-p filtering of a whole batch at once against a row-by-row version."""
    args = _randn(37, (4, 10))

    def rewrite(logits):
        probs = torch.softmax(logits / 0.8, dim=-1)
        ranked, index = probs.sort(dim=-1, descending=True)
        mass = ranked.cumsum(-1)
        drop = mass > 0.85  # here
        kept = torch.zeros_like(probs).scatter_(1, index, ranked.masked_fill(drop, 0.0))
        return kept / kept.sum(-1, keepdim=True).clamp_min(1e-9)

    def reference(logits):
        rows = []
        for row in logits / 0.8:
            ranked, index = row.sort(descending=True)
            remove = ranked.softmax(0).cumsum(0) > 0.85
            remove = torch.cat([remove.new_zeros(1), remove[:-1]])
            rows.append(row.index_fill(0, index[remove], -math.inf).softmax(0))
        return torch.stack(rows)

    return (rewrite, args), (reference, args)


def scattered_pillar_pooling():
    """Max pooling of lidar points into pillars with one scatter."""
    args = _randn(38, (12, 3), (6, 3), (4, 6))
    pillar = torch.tensor([0, 2, 1, 1, 3, 4, 0, 2, 2, 4, 1, 3])

    def rewrite(points, encoder, head):
        counts = torch.bincount(pillar)[:, None]
        centres = torch.zeros(5, 3).index_add_(0, pillar, points) / counts
        features = F.linear(points - 0.5 * centres[pillar], encoder)
        index = pillar[:, None].expand_as(features)
        pooled = features.new_zeros(5, 6).scatter_reduce(0, index, features, "amax")  # here
        return F.linear(pooled, head)

    def reference(points, encoder, head):
        pooled = []
        for p in range(5):
            inside = points[pillar == p]
            pooled.append(F.linear(inside - 0.5 * inside.mean(0), encoder).max(0).values)
        return F.linear(torch.stack(pooled), head)

    return (rewrite, args), (reference, args)


def vectorised_asian_option():
    """Monte Carlo prices of Asian calls with the time loop replaced by a cumulative sum."""
    (shocks,) = _randn(39, (32, 6))
    args = (shocks, torch.tensor([0.2, 0.25, 0.3, 0.35, 0.4, 0.45]), torch.tensor([0.9, 1.0, 1.1]))
    rate, dt = 0.03, 0.25

    def rewrite(shocks, vol, strikes):
        drift = (rate - 0.5 * vol) * dt  # here
        diffusion = vol * math.sqrt(dt)
        paths = torch.addcmul(drift, shocks, diffusion).cumsum(1).exp()
        payoff = F.relu(paths.mean(1, keepdim=True) - strikes)
        return math.exp(-rate * dt * 6) * payoff.mean(0)

    def reference(shocks, vol, strikes):
        price, total = torch.ones(32), torch.zeros(32)
        for t in range(6):
            price = price * torch.exp((rate - vol[t] ** 2 / 2) * dt + vol[t] * dt**0.5 * shocks[:, t])
            total = total + price
        payoff = (total[:, None] / 6 - strikes).clamp(min=0)
        return payoff.mean(0) * math.exp(-rate * dt * 6)

    return (rewrite, args), (reference, args)


def quantum_state_fidelity():
    """Fidelity after single-qubit gates applied by contraction rather than by Kronecker products."""
    args = _randn(40, (3, 8, 2), (3, 8, 2), (3,))

    def rx(theta):
        flip = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
        return torch.complex(torch.cos(theta / 2) * torch.eye(2), -torch.sin(theta / 2) * flip)

    def rewrite(state, target, angles):
        psi = torch.view_as_complex(state / state.norm(dim=(1, 2), keepdim=True))
        phi = torch.view_as_complex(target / target.norm(dim=(1, 2), keepdim=True))
        for wire, theta in enumerate(angles):
            psi = torch.einsum("ij,bljr->blir", rx(theta), psi.reshape(3, 2**wire, 2, -1))
        overlap = (phi * psi.reshape(3, 8)).sum(-1)  # here
        return overlap.real.square() + overlap.imag.square()

    def reference(state, target, angles):
        psi = torch.view_as_complex(state / state.norm(dim=(1, 2), keepdim=True))
        phi = torch.view_as_complex(target / target.norm(dim=(1, 2), keepdim=True))
        unitary = torch.kron(torch.kron(rx(angles[0]), rx(angles[1])), rx(angles[2]))
        overlaps = [torch.vdot(b, unitary @ a) for a, b in zip(psi, phi, strict=True)]
        return torch.stack(overlaps).abs() ** 2

    return (rewrite, args), (reference, args)
