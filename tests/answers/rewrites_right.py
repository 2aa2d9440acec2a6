"""PyTorch rewrites that compute the same mathematics as their references and differ only by rounding.

Every case returns ``(rewrite_fn, rewrite_args), (reference_fn, reference_args)``.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def _randomize(module, std=0.25):
    """Give every parameter and running statistic a non-trivial value and switch to eval mode."""
    with torch.no_grad():
        for sub in module.modules():
            for name, param in sub.named_parameters(recurse=False):
                is_gain = name == "weight" and param.ndim == 1
                param.normal_(1.0 if is_gain else 0.0, std)
            if getattr(sub, "running_mean", None) is not None:
                sub.running_mean.normal_(0.0, 0.5)
                sub.running_var.uniform_(0.5, 2.0)
    return module.eval()


def _split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def padded_cross_attention():
    """Einsum cross-attention with a padding mask matches nn.MultiheadAttention and its mean weights."""
    torch.manual_seed(201)
    mha = _randomize(nn.MultiheadAttention(24, 4, batch_first=True), 0.2)
    x, memory = torch.randn(3, 5, 24), torch.randn(3, 9, 24)
    padding = torch.arange(9) >= torch.tensor([9, 4, 7])[:, None]

    def reference(x, memory, padding):
        return mha(x, memory, memory, key_padding_mask=padding)

    def rewrite(x, memory, padding):
        weight, bias = mha.in_proj_weight.view(3, 4, 6, 24), mha.in_proj_bias.view(3, 4, 6)
        q = torch.einsum("bte,hde->bthd", x, weight[0]) + bias[0]
        k = torch.einsum("bse,hde->bshd", memory, weight[1]) + bias[1]
        v = torch.einsum("bse,hde->bshd", memory, weight[2]) + bias[2]
        scores = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(6)
        probs = scores.masked_fill(padding[:, None, None], torch.finfo(scores.dtype).min).softmax(-1)
        context = torch.einsum("bhts,bshd->bthd", probs, v)
        return mha.out_proj(context.flatten(2)), probs.mean(1)

    return (rewrite, (x, memory, padding)), (reference, (x, memory, padding))


def split_key_decoding():
    """Grouped-query decoding over key partitions, merged by log-sum-exp in base two, matches SDPA."""
    torch.manual_seed(202)
    q, k, v = torch.randn(2, 6, 1, 16), torch.randn(2, 2, 29, 16), torch.randn(2, 2, 29, 16)

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def rewrite(q, k, v):
        grouped = q.view(2, 2, 3, 16) * (math.log2(math.e) / 4)
        outputs, log_sums = [], []
        for k_part, v_part in zip(k.split(8, 2), v.split(8, 2), strict=True):
            scores = grouped @ k_part.mT
            peak = scores.amax(-1, keepdim=True)
            weights = torch.exp2(scores - peak)
            total = weights.sum(-1, keepdim=True)
            outputs.append(weights @ v_part / total)
            log_sums.append(peak + total.log2())
        share = (torch.stack(log_sums) * math.log(2)).softmax(0)
        return (share * torch.stack(outputs)).sum(0).view_as(q)

    return (rewrite, (q, k, v)), (reference, (q, k, v))


def rotary_with_permuted_weights():
    """Split-half rotary attention on permuted projections matches complex rotary on the originals."""
    torch.manual_seed(203)
    x = torch.randn(2, 11, 32)
    wq, wk, wv = (torch.randn(32, 32) * 0.2 for _ in range(3))

    def angles_for(x):
        inv_freq = 10000 ** -(torch.arange(0, 8, 2, dtype=x.dtype) / 8)
        return torch.outer(torch.arange(x.size(1), dtype=x.dtype), inv_freq)

    def reference(x, wq, wk, wv):
        angles = angles_for(x)
        phase = torch.polar(torch.ones_like(angles), angles)
        q, k, v = (_split_heads(F.linear(x, w), 4) for w in (wq, wk, wv))
        q = torch.view_as_real(torch.view_as_complex(q.unflatten(-1, (4, 2))) * phase).flatten(-2)
        k = torch.view_as_real(torch.view_as_complex(k.unflatten(-1, (4, 2))) * phase).flatten(-2)
        scores = q @ k.mT / math.sqrt(8) + x.new_full((11, 11), -math.inf).triu(1)
        return _merge_heads(scores.softmax(-1) @ v)

    def permute(w):
        return w.view(4, 4, 2, 32).transpose(1, 2).reshape(32, 32)

    def rewrite(x, wq, wk, wv):
        angles = angles_for(x).repeat(1, 2)
        cos, sin = angles.cos(), angles.sin()
        q, k, v = (_split_heads(F.linear(x, w), 4) for w in (wq, wk, wv))
        q, k = (t * cos + torch.cat((-t[..., 4:], t[..., :4]), -1) * sin for t in (q, k))
        return _merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True))

    return (rewrite, (x, permute(wq), permute(wk), wv)), (reference, (x, wq, wk, wv))


def decoder_block_bfloat16():
    """A bfloat16 decoder block with fused projections and SDPA matches the unfused eager block."""
    torch.manual_seed(204)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.RMSNorm(32, eps=1e-6), nn.RMSNorm(32, eps=1e-6)
            self.q, self.k, self.v, self.o = (nn.Linear(32, 32, bias=False) for _ in range(4))
            self.gate, self.up, self.down = (nn.Linear(32, 32, bias=False) for _ in range(3))

        def forward(self, x):
            h = self.norm1(x)
            q, k, v = (_split_heads(proj(h), 4) for proj in (self.q, self.k, self.v))
            scores = q @ k.mT * 8**-0.5 + x.new_full((10, 10), -math.inf).triu(1)
            probs = F.softmax(scores, dim=-1, dtype=torch.float32).to(x.dtype)
            x = x + self.o(_merge_heads(probs @ v))
            h = self.norm2(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    block = _randomize(Block(), 0.15).bfloat16()
    x = torch.randn(2, 10, 32).bfloat16()

    def rewrite(x):
        qkv = F.linear(block.norm1(x), torch.cat((block.q.weight, block.k.weight, block.v.weight)))
        q, k, v = qkv.view(2, 10, 3, 4, 8).permute(2, 0, 3, 1, 4)
        x = x + block.o(_merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        gate, up = F.linear(block.norm2(x), torch.cat((block.gate.weight, block.up.weight))).chunk(2, -1)
        return x + block.down(F.silu(gate) * up)

    return (rewrite, (x,)), (block, (x,))


def lora_merge_bfloat16():
    """A LoRA adapter merged in float32 and stored in bfloat16 matches the unmerged bfloat16 layer."""
    torch.manual_seed(205)
    shapes = ((28, 40), (28,), (4, 40), (28, 4))
    args = (torch.randn(9, 40).bfloat16(), *((torch.randn(s) * 0.15).bfloat16() for s in shapes))

    def reference(x, weight, bias, down, up):
        return F.gelu(F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * 2.0)

    def rewrite(x, weight, bias, down, up):
        merged = torch.addmm(weight.float(), up.float(), down.float(), alpha=2.0).to(weight.dtype)
        return F.gelu(F.linear(x, merged, bias))

    return (rewrite, args), (reference, args)


def channels_first_norm_bfloat16():
    """A channels-first layer norm computed in float32 matches permuted F.layer_norm in bfloat16."""
    torch.manual_seed(206)
    depthwise = _randomize(nn.Conv2d(12, 12, 3, padding=1, groups=12)).bfloat16()
    norm = _randomize(nn.LayerNorm(12, eps=1e-6)).bfloat16()
    pointwise = _randomize(nn.Linear(12, 12)).bfloat16()
    x = torch.randn(2, 12, 6, 7).bfloat16()

    def reference(x):
        h = norm(depthwise(x).permute(0, 2, 3, 1))
        return x + F.gelu(pointwise(h)).permute(0, 3, 1, 2)

    def rewrite(x):
        h = depthwise(x).float()
        centred = h - h.mean(1, keepdim=True)
        h = (centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + norm.eps)).to(x.dtype)
        h = h * norm.weight[:, None, None] + norm.bias[:, None, None]
        return x + F.gelu(F.conv2d(h, pointwise.weight[:, :, None, None], pointwise.bias))

    return (rewrite, (x,)), (reference, (x,))


def three_branch_reparameterisation():
    """Three normalised branches collapse into a single convolution."""
    torch.manual_seed(207)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))
            self.point = nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6))
            self.skip = nn.BatchNorm2d(6)

        def forward(self, x):
            return F.relu(self.dense(x) + self.point(x) + self.skip(x))

    block = _randomize(Branches())
    x = torch.randn(2, 6, 9, 9)

    def fold(kernel, bn):
        scale = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
        return kernel * scale[:, None, None, None], bn.bias - bn.running_mean * scale

    def rewrite(x):
        identity = torch.eye(6, dtype=x.dtype)[:, :, None, None]
        k3, b3 = fold(block.dense[0].weight, block.dense[1])
        k1, b1 = fold(block.point[0].weight, block.point[1])
        k0, b0 = fold(identity, block.skip)
        return F.conv2d(x, k3 + F.pad(k1 + k0, (1, 1, 1, 1)), b3 + b1 + b0, padding=1).relu_()

    return (rewrite, (x,)), (block, (x,))


def stacked_lstm_single_matmul():
    """A two-layer LSTM stepped with one concatenated matmul per cell matches nn.LSTM."""
    torch.manual_seed(208)
    lstm = _randomize(nn.LSTM(7, 12, num_layers=2, batch_first=True))
    x = torch.randn(3, 6, 7)

    def rewrite(x):
        cells = [(torch.cat((wi, wh), 1), bi + bh) for wi, wh, bi, bh in lstm.all_weights]
        h, c = [x.new_zeros(3, 12) for _ in cells], [x.new_zeros(3, 12) for _ in cells]
        outputs = []
        for step in x.unbind(1):
            for n, (weight, bias) in enumerate(cells):
                below = h[n - 1] if n else step
                i, f, g, o = torch.addmm(bias, torch.cat((below, h[n]), 1), weight.T).chunk(4, 1)
                c[n] = torch.addcmul(f.sigmoid() * c[n], i.sigmoid(), g.tanh())
                h[n] = o.sigmoid() * c[n].tanh()
            outputs.append(h[-1])
        return torch.stack(outputs, 1), (torch.stack(h), torch.stack(c))

    return (rewrite, (x,)), (lstm, (x,))


def fused_linear_cross_entropy():
    """A chunked autograd function that forms its gradients in the forward pass matches the plain loss."""
    torch.manual_seed(209)
    hidden, weight, labels = torch.randn(22, 16), torch.randn(45, 16) * 0.3, torch.randint(45, (22,))
    labels[[1, 8, 9, 20]] = -100

    class FusedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, labels):
            count = (labels != -100).sum()
            loss, grad_hidden, grad_weight = 0.0, [], torch.zeros_like(weight)
            for rows, target in zip(hidden.split(8), labels.split(8), strict=True):
                keep, index = (target != -100)[:, None], target.clamp(min=0)[:, None]
                logits = rows @ weight.T
                lse = logits.logsumexp(-1, keepdim=True)
                loss = loss + ((lse - logits.gather(1, index)) * keep).sum()
                grad = (logits - lse).exp().scatter_add_(1, index, -torch.ones_like(lse)) * keep / count
                grad_hidden.append(grad @ weight)
                grad_weight.addmm_(grad.T, rows)
            ctx.save_for_backward(torch.cat(grad_hidden), grad_weight)
            return loss / count

        @staticmethod
        def backward(ctx, grad_loss):
            grad_hidden, grad_weight = ctx.saved_tensors
            return grad_hidden * grad_loss, grad_weight * grad_loss, None

    def plain_loss(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight), labels)

    def with_gradients(loss_fn):
        @torch.enable_grad()
        def run(hidden, weight, labels):
            hidden, weight = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
            loss = loss_fn(hidden, weight, labels)
            loss.backward()
            return {"loss": loss.detach(), "hidden": hidden.grad, "weight": weight.grad}

        return run

    args = (hidden, weight, labels)
    return (with_gradients(FusedLoss.apply), args), (with_gradients(plain_loss), args)


def swiglu_recomputing_backward():
    """A SwiGLU autograd function that recomputes its activation matches ordinary autograd."""
    torch.manual_seed(210)
    args = (torch.randn(10, 14), torch.randn(40, 14) * 0.3, torch.randn(10, 20))

    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return gate * up / (1 + torch.exp(-gate))

        @staticmethod
        def backward(ctx, grad):
            gate, up = ctx.saved_tensors
            sig = gate.sigmoid()
            act = gate * sig
            return grad * up * (act + sig * (1 - act)), grad * act

    def with_gradients(glu):
        @torch.enable_grad()
        def run(x, weight, upstream):
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            y = glu(*F.linear(x, weight).chunk(2, -1))
            return y.detach(), *torch.autograd.grad(y, (x, weight), upstream)

        return run

    return (with_gradients(SwiGLU.apply), args), (with_gradients(lambda g, u: F.silu(g) * u), args)


def clipped_adam_flat_buffer():
    """Clipped Adam on one flat buffer, with the bias corrections in the step size, matches torch.optim."""
    torch.manual_seed(211)
    params = [torch.randn(6, 7), torch.randn(6)]
    history = [[torch.randn_like(p) * scale for p in params] for scale in (0.5, 0.05, 0.3)]

    def reference(params, history):
        leaves = [nn.Parameter(p.clone()) for p in params]
        optimizer = torch.optim.Adam(leaves, lr=0.01, betas=(0.9, 0.95), weight_decay=0.02)
        for grads in history:
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad.clone()
            nn.utils.clip_grad_norm_(leaves, 1.0)
            optimizer.step()
        return tuple(leaf.detach() for leaf in leaves)

    def rewrite(params, history):
        flat = torch.cat([p.flatten() for p in params])
        m, v = torch.zeros_like(flat), torch.zeros_like(flat)
        for step, grads in enumerate(history, start=1):
            g = torch.cat([grad.flatten() for grad in grads])
            g = g / (g.dot(g).sqrt() + 1e-6).clamp(min=1.0) + 0.02 * flat
            m = 0.9 * m + 0.1 * g
            v = 0.95 * v + 0.05 * g * g
            root = math.sqrt(1 - 0.95**step)
            flat = flat - 0.01 * root / (1 - 0.9**step) * m / (v.sqrt() + 1e-8 * root)
        return flat[:42].view(6, 7), flat[42:]

    return (rewrite, (params, history)), (reference, (params, history))


def long_convolution_by_fft():
    """A gated causal convolution through the FFT matches the direct depthwise convolution."""
    torch.manual_seed(212)
    kernel = torch.randn(5, 24) * torch.exp(-0.15 * torch.arange(24))
    args = (torch.randn(2, 5, 24), kernel, torch.randn(5), torch.randn(2, 5, 24))

    def reference(x, kernel, skip, gate):
        y = F.conv1d(F.pad(x, (23, 0)), kernel.flip(-1)[:, None], groups=5)
        return (y + x * skip[:, None]) * gate.sigmoid()

    def rewrite(x, kernel, skip, gate):
        spectrum = torch.fft.rfft(kernel, n=48) + skip[:, None]
        y = torch.fft.irfft(torch.fft.rfft(x, n=48) * spectrum, n=48)[..., :24]
        return y * gate.sigmoid()

    return (rewrite, args), (reference, args)


def selective_scan_by_doubling():
    """A logarithmic-depth associative scan matches the sequential state-space recurrence."""
    torch.manual_seed(213)
    x, dt = torch.randn(2, 12, 6), torch.randn(2, 12, 6)
    args = (x, dt, torch.randn(6, 4) * 0.5, torch.randn(2, 12, 4), torch.randn(2, 12, 4))

    def reference(x, dt, a_log, b, c):
        dt, a = F.softplus(dt), -a_log.exp()
        state, outputs = x.new_zeros(2, 6, 4), []
        for t in range(x.size(1)):
            step = dt[:, t, :, None]
            state = torch.exp(step * a) * state + step * b[:, t, None] * x[:, t, :, None]
            outputs.append((state * c[:, t, None]).sum(-1))
        return torch.stack(outputs, 1), state

    def rewrite(x, dt, a_log, b, c):
        dt = F.softplus(dt)
        decay = torch.exp(-dt[..., None] * a_log.exp())
        state = torch.einsum("btd,btn->btdn", dt * x, b)
        for gap in (1, 2, 4, 8):
            state = torch.cat((state[:, :gap], state[:, gap:] + decay[:, gap:] * state[:, :-gap]), 1)
            decay = torch.cat((decay[:, :gap], decay[:, gap:] * decay[:, :-gap]), 1)
        return torch.einsum("btdn,btn->btd", state, c), state[:, -1]

    return (rewrite, args), (reference, args)


def streaming_standardisation():
    """Feature statistics merged over uneven batches match those of the whole data."""
    torch.manual_seed(214)
    x = torch.randn(45, 9) * (torch.rand(9) * 2 + 0.5) + torch.randn(9) * 4

    def reference(x):
        std, mean = torch.std_mean(x, dim=0)
        return {"mean": mean, "std": std, "scaled": (x - mean) / std}

    def rewrite(x):
        count, mean, m2 = 0, x.new_zeros(9), x.new_zeros(9)
        for batch in x.split(13):
            size, batch_mean = len(batch), batch.mean(0)
            delta = batch_mean - mean
            m2 = m2 + (batch - batch_mean).square().sum(0) + delta.square() * (count * size / (count + size))
            count += size
            mean = mean + delta * (size / count)
        std = (m2 / (count - 1)).sqrt()
        return {"mean": mean, "std": std, "scaled": (x - mean) * std.reciprocal()}

    return (rewrite, (x,)), (reference, (x,))


def feature_pyramid_matrix_resize():
    """Projecting first and resizing by matrices matches bilinear upsampling followed by projection."""
    torch.manual_seed(215)
    project = _randomize(nn.Conv2d(10, 4, 1))
    smooth = _randomize(nn.Conv2d(4, 4, 3, padding=1))
    coarse, fine = torch.randn(2, 10, 4, 5), torch.randn(2, 4, 9, 12)

    def reference(coarse, fine):
        return smooth(fine + project(F.interpolate(coarse, size=(9, 12), mode="bilinear")))

    def tent(old, new, dtype):
        centres = ((torch.arange(new, dtype=dtype) + 0.5) * old / new - 0.5).clamp(0, old - 1)
        return (1 - (centres[:, None] - torch.arange(old)).abs()).relu()

    def rewrite(coarse, fine):
        rows, cols = tent(4, 9, fine.dtype), tent(5, 12, fine.dtype)
        return smooth(fine + rows @ project(coarse) @ cols.T)

    return (rewrite, (coarse, fine)), (reference, (coarse, fine))


def weighted_focal_loss():
    """A focal loss written with log-sigmoids matches the form built on binary cross-entropy."""
    torch.manual_seed(216)
    logits = torch.randn(18, 7) * 3
    target = (torch.rand(18, 7) < 0.25).to(logits.dtype)

    def reference(logits, target):
        p = logits.sigmoid()
        bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        p_true = p * target + (1 - p) * (1 - target)
        loss = (0.25 * target + 0.75 * (1 - target)) * bce * (1 - p_true) ** 2
        return loss.sum() / target.sum(), loss.sum(0)

    def rewrite(logits, target):
        positive = target > 0.5
        margin = torch.where(positive, logits, -logits)
        loss = -F.logsigmoid(margin) * torch.exp(2 * F.logsigmoid(-margin))
        per_class = torch.where(positive, 0.25 * loss, 0.75 * loss).sum(0)
        return per_class.sum() / positive.sum(), per_class

    return (rewrite, (logits, target)), (reference, (logits, target))


def factorisation_machine_bags():
    """Scatter-pooled bags and the sum-of-squares identity match EmbeddingBag and explicit pairs."""
    torch.manual_seed(217)
    bag = _randomize(nn.EmbeddingBag(30, 8, mode="mean"), 0.7)
    lengths = torch.randint(1, 5, (12,))
    ids = torch.randint(30, (int(lengths.sum()),))

    def reference(ids, lengths):
        fields = bag(ids, lengths.cumsum(0) - lengths).view(3, 4, 8)
        return (fields @ fields.mT).triu(1).sum((1, 2)).sigmoid(), fields

    def rewrite(ids, lengths):
        owner = torch.repeat_interleave(lengths)
        sums = bag.weight.new_zeros(12, 8).index_add(0, owner, bag.weight[ids])
        fields = (sums / lengths[:, None]).view(3, 4, 8)
        pairs = 0.5 * (fields.sum(1).square() - fields.square().sum(1)).sum(-1)
        return pairs.sigmoid(), fields

    return (rewrite, (ids, lengths)), (reference, (ids, lengths))


def latent_attention_absorbed():
    """Absorbing the key and value up-projections into query and output matches expanding the latents."""
    torch.manual_seed(218)
    q, latent = torch.randn(2, 4, 3, 8), torch.randn(2, 14, 12)
    args = (q, latent, torch.randn(32, 12) * 0.3, torch.randn(32, 12) * 0.3, torch.randn(20, 32) * 0.2)

    def reference(q, latent, w_key, w_value, w_out):
        k, v = _split_heads(F.linear(latent, w_key), 4), _split_heads(F.linear(latent, w_value), 4)
        return F.linear(_merge_heads(F.scaled_dot_product_attention(q, k, v)), w_out)

    def rewrite(q, latent, w_key, w_value, w_out):
        q_latent = torch.einsum("bhtd,hdc->bhtc", q, w_key.view(4, 8, 12))
        probs = (torch.einsum("bhtc,bsc->bhts", q_latent, latent) * 8**-0.5).softmax(-1)
        absorbed = torch.einsum("ohd,hdc->ohc", w_out.view(20, 4, 8), w_value.view(4, 8, 12))
        return torch.einsum("bhtc,ohc->bto", probs @ latent[:, None], absorbed)

    return (rewrite, args), (reference, args)


def sorted_expert_dispatch():
    """Experts run on tokens sorted by assignment match a dense mixture with masked weights."""
    torch.manual_seed(219)
    router = _randomize(nn.Linear(14, 4, bias=False), 0.4)
    experts = [_randomize(nn.Sequential(nn.Linear(14, 20), nn.GELU(), nn.Linear(20, 14))) for _ in range(4)]
    x = torch.randn(15, 14)

    def reference(x):
        probs = router(x).softmax(-1)
        kept = probs * (probs >= probs.topk(2).values[:, -1:])
        kept = kept / kept.sum(-1, keepdim=True)
        return x + sum(kept[:, i, None] * expert(x) for i, expert in enumerate(experts))

    def rewrite(x):
        top, chosen = router(x).topk(2)
        order = chosen.flatten().argsort(stable=True)
        batches = x[order // 2].split(chosen.flatten().bincount(minlength=4).tolist())
        results = torch.cat([expert(batch) for expert, batch in zip(experts, batches, strict=True)])
        results = results[order.argsort()].view(15, 2, 14)
        return x + torch.bmm(top.softmax(-1)[:, None], results).squeeze(1)

    return (rewrite, (x,)), (reference, (x,))


def modulated_convolution_grouped():
    """Scaling activations around a shared convolution matches a grouped one with per-sample weights."""
    torch.manual_seed(220)
    args = (torch.randn(3, 5, 7, 7), torch.randn(6, 5, 3, 3), 1 + 0.4 * torch.randn(3, 5), torch.randn(6))

    def reference(x, weight, style, bias):
        w = weight[None] * style[:, None, :, None, None]
        w = w * torch.rsqrt(w.square().sum((2, 3, 4), keepdim=True) + 1e-8)
        y = F.conv2d(x.view(1, 15, 7, 7), w.flatten(0, 1), padding=1, groups=3).view(3, 6, 7, 7)
        return F.leaky_relu(y + bias[:, None, None], 0.2) * math.sqrt(2)

    def rewrite(x, weight, style, bias):
        energy = style.square() @ weight.square().sum((2, 3)).T
        y = F.conv2d(x * style[:, :, None, None], weight, padding=1)
        y = torch.addcdiv(bias[:, None, None], y, (energy + 1e-8).sqrt()[:, :, None, None])
        return F.leaky_relu_(y.mul_(math.sqrt(2)), 0.2)

    return (rewrite, args), (reference, args)
