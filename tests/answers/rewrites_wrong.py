"""PyTorch rewrites of PyTorch references, each with one mistake on the marked line.

Every case returns ``(rewrite_fn, rewrite_args), (reference_fn, reference_args)``.
"""

import copy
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
    batch, length, _ = x.shape
    return x.view(batch, length, heads, -1).transpose(1, 2)


def _merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def _rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def _rms_norm(x, weight, eps=1e-6):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))


def grouped_query_attention():
    """Eager grouped-query attention tiles the key/value heads instead of repeating each in place."""
    torch.manual_seed(101)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj = nn.Linear(32, 48, bias=False)
            self.k_proj = nn.Linear(32, 16, bias=False)
            self.v_proj = nn.Linear(32, 16, bias=False)
            self.o_proj = nn.Linear(48, 32, bias=False)

        def attend(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        def forward(self, x):
            q = _split_heads(self.q_proj(x), 6)
            k = _split_heads(self.k_proj(x), 2)
            v = _split_heads(self.v_proj(x), 2)
            return self.o_proj(_merge_heads(self.attend(q, k, v)))

    def repeat_kv(states, n_rep):
        batch, heads, length, dim = states.shape
        states = states[:, None].expand(batch, n_rep, heads, length, dim)  # here
        return states.reshape(batch, heads * n_rep, length, dim)

    class EagerAttention(Attention):
        def attend(self, q, k, v):
            k, v = repeat_kv(k, 3), repeat_kv(v, 3)
            scores = q @ k.transpose(2, 3) / math.sqrt(q.size(-1))
            mask = torch.full(scores.shape[-2:], -math.inf, dtype=q.dtype).triu(1)
            return (scores + mask).softmax(-1) @ v

    reference = _randomize(Attention(), 0.2)
    rewrite = EagerAttention().eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 10, 32)
    return (rewrite, (x,)), (reference, (x,))


def rotary_from_complex():
    """A real-valued port of complex rotary embeddings lays out its angles for the split-half convention."""
    torch.manual_seed(102)
    q, k = torch.randn(2, 2, 3, 12, 16).unbind(0)
    inv_freq = 1.0 / 10000 ** (torch.arange(0, 16, 2) / 16)

    def reference(q, k, inv_freq):
        angles = torch.outer(torch.arange(q.size(2), dtype=q.dtype), inv_freq)
        phase = torch.polar(torch.ones_like(angles), angles)
        q = torch.view_as_real(torch.view_as_complex(q.unflatten(-1, (-1, 2))) * phase).flatten(-2)
        k = torch.view_as_real(torch.view_as_complex(k.unflatten(-1, (-1, 2))) * phase).flatten(-2)
        return q @ k.mT

    def rotate_pairs(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)

    def rewrite(q, k, inv_freq):
        positions = torch.arange(q.size(2), dtype=q.dtype)
        freqs = positions[:, None] * inv_freq[None, :]
        emb = torch.cat((freqs, freqs), dim=-1)  # here
        cos, sin = emb.cos(), emb.sin()
        q = q * cos + rotate_pairs(q) * sin
        k = k * cos + rotate_pairs(k) * sin
        return torch.einsum("bhid,bhjd->bhij", q, k)

    return (rewrite, (q, k, inv_freq)), (reference, (q, k, inv_freq))


def cached_prefill_mask():
    """SDPA over a key/value cache aligns the causal mask to the top left although the cache is longer."""
    torch.manual_seed(103)
    qkv = _randomize(nn.Linear(24, 72), 0.2)
    out = _randomize(nn.Linear(24, 24))
    x = torch.randn(2, 4, 24)
    past_k, past_v = torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 8)

    def project(x, past_k, past_v):
        q, k, v = (_split_heads(t, 3) for t in qkv(x).chunk(3, -1))
        return q, torch.cat((past_k, k), 2), torch.cat((past_v, v), 2)

    def reference(x, past_k, past_v):
        q, k, v = project(x, past_k, past_v)
        query_pos = past_k.size(2) + torch.arange(q.size(2))
        future = torch.arange(k.size(2))[None, :] > query_pos[:, None]
        scores = (q @ k.mT * 8**-0.5).masked_fill(future, -math.inf)
        return out(_merge_heads(scores.softmax(-1) @ v)), (k, v)

    def rewrite(x, past_k, past_v):
        q, k, v = project(x, past_k, past_v)
        q_len, kv_len = q.size(2), k.size(2)
        allowed = torch.ones(q_len, kv_len, dtype=torch.bool).tril()  # here
        context = F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        return out(_merge_heads(context)), (k, v)

    return (rewrite, (x, past_k, past_v)), (reference, (x, past_k, past_v))


def blockwise_attention_accumulator():
    """Online-softmax attention rescales its denominator but not its accumulator when the maximum moves."""
    torch.manual_seed(104)
    q, k, v = torch.randn(2, 2, 9, 16), torch.randn(2, 2, 24, 16), torch.randn(2, 2, 24, 16)

    def reference(q, k, v):
        return torch.softmax(q @ k.transpose(-1, -2) * 0.25, dim=-1) @ v

    def rewrite(q, k, v):
        row_max = q.new_full((*q.shape[:-1], 1), -math.inf)
        denom = torch.zeros_like(row_max)
        acc = torch.zeros_like(q)
        for k_block, v_block in zip(k.split(8, 2), v.split(8, 2), strict=True):
            scores = q @ k_block.transpose(-1, -2) * 0.25
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            correction = torch.exp(row_max - new_max)
            weights = torch.exp(scores - new_max)
            denom = denom * correction + weights.sum(-1, keepdim=True)
            acc = acc + weights @ v_block  # here
            row_max = new_max
        return acc / denom

    return (rewrite, (q, k, v)), (reference, (q, k, v))


def fused_qkv_layout():
    """A fused projection stacked as query, key, value is read as though it were interleaved by head."""
    torch.manual_seed(105)

    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(32)
            self.query, self.key, self.value, self.dense = (nn.Linear(32, 32) for _ in range(4))

        def forward(self, x):
            h = self.norm(x)
            q, k, v = (_split_heads(proj(h), 4) for proj in (self.query, self.key, self.value))
            probs = (q @ k.mT / math.sqrt(8)).softmax(-1)
            return x + self.dense(_merge_heads(probs @ v))

    class Fused(nn.Module):
        def __init__(self, source):
            super().__init__()
            self.norm, self.dense = copy.deepcopy(source.norm), copy.deepcopy(source.dense)
            self.qkv = nn.Linear(32, 96)
            parts = (source.query, source.key, source.value)
            self.qkv.weight = nn.Parameter(torch.cat([p.weight.detach() for p in parts]))
            self.qkv.bias = nn.Parameter(torch.cat([p.bias.detach() for p in parts]))

        def forward(self, x):
            batch, length, _ = x.shape
            qkv = self.qkv(self.norm(x))
            q, k, v = qkv.view(batch, length, 4, 3, 8).permute(3, 0, 2, 1, 4)  # here
            context = F.scaled_dot_product_attention(q, k, v)
            return x + self.dense(_merge_heads(context))

    reference = _randomize(Separate(), 0.2)
    x = torch.randn(2, 7, 32)
    return (Fused(reference).eval(), (x,)), (reference, (x,))


def rank_stabilised_lora_merge():
    """Merging rank-stabilised LoRA adapters uses the scale of ordinary LoRA."""
    torch.manual_seed(106)
    alpha, rank = 8, 4
    layers = [
        {
            "weight": torch.randn(fan_out, fan_in) * 0.2,
            "bias": torch.randn(fan_out) * 0.1,
            "down": torch.randn(rank, fan_in) * 0.1,
            "up": torch.randn(fan_out, rank) * 0.1,
        }
        for fan_in, fan_out in ((20, 36), (36, 12))
    ]
    x = torch.randn(6, 20)

    def reference(x, layers):
        for layer in layers:
            update = F.linear(F.linear(x, layer["down"]), layer["up"])
            x = F.silu(F.linear(x, layer["weight"], layer["bias"]) + update * (alpha / math.sqrt(rank)))
        return x

    def merge(layer):
        delta = layer["up"] @ layer["down"]
        return layer["weight"] + delta * (alpha / rank)  # here

    def rewrite(x, layers):
        for layer in layers:
            x = F.silu(F.linear(x, merge(layer), layer["bias"]))
        return x

    return (rewrite, (x, layers)), (reference, (x, layers))


def batch_norm_folding_bias():
    """Folding batch norm into a convolution adds the convolution's own bias without scaling it."""
    torch.manual_seed(107)
    net = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 12, 3, stride=2, padding=1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
    )
    _randomize(net)
    x = torch.randn(2, 3, 10, 10)

    def fold(conv, bn):
        scale = bn.weight / torch.sqrt(bn.running_var + bn.eps)
        weight = conv.weight * scale.view(-1, 1, 1, 1)
        bias = bn.bias - bn.running_mean * scale
        if conv.bias is not None:
            bias = bias + conv.bias  # here
        return weight, bias

    def rewrite(x):
        for conv, bn in ((net[0], net[1]), (net[3], net[4])):
            weight, bias = fold(conv, bn)
            x = F.conv2d(x, weight, bias, conv.stride, conv.padding).relu()
        return x

    return (rewrite, (x,)), (net, (x,))


def gru_reset_gate():
    """A hand-written GRU leaves the recurrent candidate bias outside the reset gate."""
    torch.manual_seed(108)
    gru = _randomize(nn.GRU(10, 14, batch_first=True))
    x, h0 = torch.randn(3, 5, 10), torch.randn(1, 3, 14)

    def rewrite(x, h0):
        w_r, w_z, w_n = gru.weight_hh_l0.chunk(3)
        b_r, b_z, b_n = gru.bias_hh_l0.chunk(3)
        projected = F.linear(x, gru.weight_ih_l0, gru.bias_ih_l0)
        h, outputs = h0[0], []
        for step in projected.unbind(1):
            x_r, x_z, x_n = step.chunk(3, dim=1)
            reset = torch.sigmoid(x_r + h @ w_r.T + b_r)
            update = torch.sigmoid(x_z + h @ w_z.T + b_z)
            candidate = torch.tanh(x_n + reset * (h @ w_n.T) + b_n)  # here
            h = (1 - update) * candidate + update * h
            outputs.append(h)
        return torch.stack(outputs, 1), h[None]

    return (rewrite, (x, h0)), (gru, (x, h0))


def bidirectional_lstm_order():
    """An unrolled bidirectional LSTM does not put the backward outputs back into time order."""
    torch.manual_seed(109)
    lstm = _randomize(nn.LSTM(8, 12, bidirectional=True))
    head = _randomize(nn.Linear(24, 5))
    x = torch.randn(6, 3, 8)

    def reference(x):
        return head(lstm(x)[0]).log_softmax(-1)

    def scan(x, w_ih, w_hh, b_ih, b_hh):
        h = c = x.new_zeros(x.size(1), 12)
        states = []
        for x_t in x:
            i, f, g, o = (F.linear(x_t, w_ih, b_ih) + F.linear(h, w_hh, b_hh)).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            states.append(h)
        return torch.stack(states)

    def rewrite(x):
        forward = scan(x, *lstm.all_weights[0])
        backward = scan(x.flip(0), *lstm.all_weights[1])
        features = torch.cat((forward, backward), dim=-1)  # here
        return head(features).log_softmax(-1)

    return (rewrite, (x,)), (reference, (x,))


def chunked_lm_loss_token_count():
    """A chunked language-model loss counts its tokens by the padding id, not by the ignore index."""
    torch.manual_seed(110)
    hidden, weight = torch.randn(3, 13, 16), torch.randn(50, 16) * 0.3
    labels = torch.randint(50, (3, 13))
    labels[0, :4] = -100
    labels[2, 10:] = -100

    def reference(hidden, weight, labels):
        logits = F.linear(hidden, weight)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def rewrite(hidden, weight, labels):
        rows, targets = hidden[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        total, count = 0.0, 0
        for row_chunk, target_chunk in zip(rows.split(12), targets.split(12), strict=True):
            logits = row_chunk @ weight.T
            total = total + F.cross_entropy(logits, target_chunk, reduction="sum")
            count = count + (target_chunk != 0).sum()  # here
        return total / count

    return (rewrite, (hidden, weight, labels)), (reference, (hidden, weight, labels))


def label_smoothing_mass():
    """Hand-written label smoothing sums the log-probabilities over classes where it should average them."""
    torch.manual_seed(111)
    classifier = _randomize(nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 9)))
    x, target = torch.randn(14, 12), torch.randint(9, (14,))

    class SmoothedLoss(nn.Module):
        def __init__(self, smoothing):
            super().__init__()
            self.smoothing = smoothing

        def forward(self, logits, target):
            log_probs = logits - logits.logsumexp(-1, keepdim=True)
            nll = -log_probs.gather(-1, target[:, None]).squeeze(-1)
            uniform = -log_probs.sum(dim=-1)  # here
            loss = (1 - self.smoothing) * nll + self.smoothing * uniform
            return loss.mean()

    def evaluate(criterion):
        def run(x, target):
            logits = classifier(x)
            return {"loss": criterion(logits, target), "logits": logits}

        return run

    rewrite, reference = evaluate(SmoothedLoss(0.1)), evaluate(nn.CrossEntropyLoss(label_smoothing=0.1))
    return (rewrite, (x, target)), (reference, (x, target))


def adamw_decay_scale():
    """A hand-written AdamW applies its weight decay without the learning rate."""
    torch.manual_seed(112)
    param = torch.randn(8, 6)
    grads = tuple(torch.randn(8, 6) * 0.3 for _ in range(3))
    lr, beta1, beta2, eps, decay = 0.02, 0.9, 0.99, 1e-8, 0.01

    def reference(param, grads):
        p = nn.Parameter(param.clone())
        optimizer = torch.optim.AdamW([p], lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
        for grad in grads:
            p.grad = grad.clone()
            optimizer.step()
        return p.detach()

    def rewrite(param, grads):
        p, m, v = param.clone(), torch.zeros_like(param), torch.zeros_like(param)
        for step, grad in enumerate(grads, start=1):
            m = beta1 * m + (1 - beta1) * grad
            v = beta2 * v + (1 - beta2) * grad.square()
            m_hat, v_hat = m / (1 - beta1**step), v / (1 - beta2**step)
            p = p * (1 - decay)  # here
            p = p - lr * m_hat / (v_hat.sqrt() + eps)
        return p

    return (rewrite, (param, grads)), (reference, (param, grads))


def momentum_buffer_alias():
    """A hand-written SGD starts its momentum buffer as an alias of a gradient buffer that it then reuses."""
    torch.manual_seed(113)
    weight, inputs, targets = torch.randn(4, 10) * 0.4, torch.randn(3, 12, 10), torch.randn(3, 12, 4)

    def reference(weight, inputs, targets):
        w = nn.Parameter(weight.clone())
        optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.9)
        for x, y in zip(inputs, targets, strict=True):
            optimizer.zero_grad()
            with torch.enable_grad():
                F.mse_loss(F.linear(x, w), y).backward()
            optimizer.step()
        return w.detach()

    def rewrite(weight, inputs, targets):
        w, grad, velocity = weight.clone(), torch.zeros_like(weight), None
        for x, y in zip(inputs, targets, strict=True):
            residual = (x @ w.T - y) * (2 / y.numel())
            grad.copy_(residual.T @ x)
            if velocity is None:
                velocity = grad.detach()  # here
            else:
                velocity.mul_(0.9).add_(grad)
            w.add_(velocity, alpha=-0.1)
        return w

    return (rewrite, (weight, inputs, targets)), (reference, (weight, inputs, targets))


def rms_norm_backward_projection():
    """A custom RMSNorm backward computes its projection term from the gradient before the gain."""
    torch.manual_seed(114)
    x, weight, upstream = torch.randn(3, 5, 24), 1 + 0.3 * torch.randn(24), torch.randn(3, 5, 24)

    class FastRMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            ctx.save_for_backward(x, weight, rstd)
            return x * rstd * weight

        @staticmethod
        def backward(ctx, grad_out):
            x, weight, rstd = ctx.saved_tensors
            normed = x * rstd
            scaled = grad_out * weight
            projection = (grad_out * normed).mean(-1, keepdim=True)  # here
            grad_x = (scaled - normed * projection) * rstd
            return grad_x, (grad_out * normed).sum((0, 1))

    def with_gradients(norm):
        @torch.enable_grad()
        def run(x, weight, upstream):
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            y = norm(x, weight)
            return y.detach(), *torch.autograd.grad(y, (x, weight), upstream)

        return run

    args = (x, weight, upstream)
    return (with_gradients(FastRMSNorm.apply), args), (with_gradients(_rms_norm), args)


def embedding_backward_duplicates():
    """A custom embedding backward loses the contributions of repeated token ids."""
    torch.manual_seed(115)
    table, proj = torch.randn(20, 12), torch.randn(6, 12) * 0.3
    ids = torch.randint(20, (3, 9))

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, ids, table):
            ctx.save_for_backward(ids)
            ctx.rows = table.size(0)
            return table[ids]

        @staticmethod
        def backward(ctx, grad_out):
            (ids,) = ctx.saved_tensors
            flat = grad_out.reshape(-1, grad_out.size(-1))
            grad_table = flat.new_zeros(ctx.rows, flat.size(1))
            grad_table[ids.flatten()] += flat  # here
            return None, grad_table

    @torch.enable_grad()
    def loss_and_grad(lookup, ids, table, proj):
        table = table.detach().requires_grad_()
        loss = F.linear(lookup(ids, table), proj).cumsum(1).tanh().square().mean()
        loss.backward()
        return {"loss": loss.detach(), "grad": table.grad}

    def rewrite(ids, table, proj):
        return loss_and_grad(Lookup.apply, ids, table, proj)

    def reference(ids, table, proj):
        return loss_and_grad(F.embedding, ids, table, proj)

    return (rewrite, (ids, table, proj)), (reference, (ids, table, proj))


def bilinear_resize_centres():
    """A separable bilinear resize of position embeddings omits the half-pixel offset."""
    torch.manual_seed(116)
    patches, pos_embed = torch.randn(2, 6, 9, 11), torch.randn(1, 6, 5, 5) * 0.5

    def reference(patches, pos_embed):
        resized = F.interpolate(pos_embed, patches.shape[-2:], mode="bilinear", align_corners=False)
        return (patches + resized).flatten(2).transpose(1, 2)

    def resize_last(x, size):
        old = x.size(-1)
        source = torch.arange(size, dtype=x.dtype) * (old / size)  # here
        source = source.clamp(0, old - 1)
        low = source.floor().long()
        high = (low + 1).clamp(max=old - 1)
        return torch.lerp(x[..., low], x[..., high], source - low)

    def rewrite(patches, pos_embed):
        height, width = patches.shape[-2:]
        resized = resize_last(resize_last(pos_embed, width).mT, height).mT
        return (patches + resized).flatten(2).transpose(1, 2)

    return (rewrite, (patches, pos_embed)), (reference, (patches, pos_embed))


def pooling_mixer_borders():
    """A pooling token mixer written as a depthwise convolution counts the padding in its averages."""
    torch.manual_seed(117)
    norm = _randomize(nn.GroupNorm(1, 6))
    pool = nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)
    layer_scale = torch.rand(6, 1, 1) + 0.2
    x = torch.randn(2, 6, 8, 8)

    def reference(x):
        h = norm(x)
        return x + layer_scale * (pool(h) - h)

    def rewrite(x):
        h = norm(x)
        box = h.new_ones(6, 1, 3, 3)
        total = F.conv2d(h, box, padding=1, groups=6)
        inside = F.pad(torch.ones_like(h), (1, 1, 1, 1), mode="replicate")  # here
        count = F.conv2d(inside, box, groups=6)
        return torch.addcmul(x, layer_scale, total / count - h)

    return (rewrite, (x,)), (reference, (x,))


def max_pool_padding_value():
    """Max pooling through unfolded windows pads with zeros, which beat negative activations."""
    torch.manual_seed(118)
    stem = _randomize(nn.Sequential(nn.Conv2d(3, 5, 3), nn.LeakyReLU(0.3)))
    neck = _randomize(nn.Conv2d(5, 7, 1))
    x = torch.randn(2, 3, 11, 11)

    class WindowMax(nn.Module):
        def forward(self, x):
            padded = F.pad(x, (1, 1, 1, 1))  # here
            windows = padded.unfold(2, 3, 2).unfold(3, 3, 2)
            return windows.amax(dim=(-2, -1))

    rewrite = nn.Sequential(stem, WindowMax(), neck).eval()
    reference = nn.Sequential(stem, nn.MaxPool2d(3, stride=2, padding=1), neck).eval()
    return (rewrite, (x,)), (reference, (x,))


def group_norm_variance():
    """A hand-written group norm in a residual block uses the unbiased variance."""
    torch.manual_seed(119)

    class ManualGroupNorm(nn.GroupNorm):
        def forward(self, x):
            grouped = x.reshape(x.size(0), self.num_groups, -1)
            mean = grouped.mean(-1, keepdim=True)
            var = grouped.var(-1, keepdim=True)  # here
            normed = ((grouped - mean) / torch.sqrt(var + self.eps)).view_as(x)
            return normed * self.weight[:, None, None] + self.bias[:, None, None]

    class ResBlock(nn.Module):
        def __init__(self, norm_cls):
            super().__init__()
            self.norm1, self.norm2 = norm_cls(4, 8), norm_cls(4, 8)
            self.conv1, self.conv2 = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
            self.time_proj = nn.Linear(12, 8)

        def forward(self, x, time_emb):
            h = self.conv1(F.silu(self.norm1(x)))
            h = h + self.time_proj(F.silu(time_emb))[:, :, None, None]
            return x + self.conv2(F.silu(self.norm2(h)))

    reference = _randomize(ResBlock(nn.GroupNorm), 0.15)
    rewrite = ResBlock(ManualGroupNorm).eval()
    rewrite.load_state_dict(reference.state_dict())
    args = (torch.randn(2, 8, 5, 5), torch.randn(2, 12))
    return (rewrite, args), (reference, args)


def soft_capped_attention_scale():
    """Soft-capped attention folds the head size, not the configured scalar, into the queries."""
    torch.manual_seed(120)
    config = {"head_dim": 16, "query_scalar": 12, "softcap": 5.0}
    q, k, v = (torch.randn(2, 3, 10, 16) * 1.5 for _ in range(3))

    def reference(q, k, v):
        scores = torch.matmul(q, k.transpose(2, 3)) * config["query_scalar"] ** -0.5
        scores = torch.tanh(scores / config["softcap"]) * config["softcap"]
        scores = scores + torch.full((10, 10), -math.inf, dtype=q.dtype).triu(1)
        return _merge_heads(torch.matmul(F.softmax(scores, dim=-1), v))

    def rewrite(q, k, v):
        cap = config["softcap"]
        q = q * (config["head_dim"] ** -0.5 / cap)  # here
        scores = cap * torch.einsum("bhqd,bhkd->bhqk", q, k).tanh()
        causal = torch.ones(10, 10, dtype=torch.bool).tril()
        probs = torch.where(causal, scores, -math.inf).softmax(-1)
        return torch.einsum("bhqk,bhkd->bqhd", probs, v).flatten(2)

    return (rewrite, (q, k, v)), (reference, (q, k, v))


def sliding_window_width():
    """A decoder whose second layer uses a sliding window lets that layer see one token too many."""
    torch.manual_seed(121)
    window = 5
    layers = [
        _randomize(nn.ModuleDict({"norm": nn.RMSNorm(24), "qkv": nn.Linear(24, 72), "o": nn.Linear(24, 24)}))
        for _ in range(2)
    ]
    x = torch.randn(2, 12, 24)

    def reference(x):
        causal = torch.ones(12, 12, dtype=torch.bool).tril()
        for layer, mask in zip(layers, (causal, causal.triu(1 - window)), strict=True):
            q, k, v = (_split_heads(t, 3) for t in layer.qkv(layer.norm(x)).chunk(3, -1))
            scores = (q @ k.mT / math.sqrt(8)).masked_fill(~mask, -math.inf)
            x = x + layer.o(_merge_heads(scores.softmax(-1) @ v))
        return x

    def make_mask(length, sliding):
        positions = torch.arange(length)
        distance = positions[:, None] - positions[None, :]
        mask = distance >= 0
        if sliding:
            mask = mask & (distance <= window)  # here
        return mask

    def rewrite(x):
        for index, layer in enumerate(layers):
            q, k, v = layer.qkv(layer.norm(x)).unflatten(-1, (3, 3, 8)).permute(2, 0, 3, 1, 4)
            mask = make_mask(x.size(1), sliding=index % 2 == 1)
            x = x + layer.o(_merge_heads(F.scaled_dot_product_attention(q, k, v, mask)))
        return x

    return (rewrite, (x,)), (reference, (x,))


def expert_routing_weights():
    """A sparse mixture of experts does not renormalise the routing weights it keeps."""
    torch.manual_seed(122)
    gate = torch.randn(4, 16) * 0.3
    w_in, w_out = torch.randn(4, 16, 24) * 0.25, torch.randn(4, 24, 16) * 0.2
    x = torch.randn(14, 16)

    def reference(x, gate, w_in, w_out):
        logits = F.linear(x, gate)
        top, chosen = logits.topk(2, dim=-1)
        weights = torch.zeros_like(logits).scatter(1, chosen, top.softmax(-1))
        hidden = F.silu(torch.einsum("td,edh->teh", x, w_in))
        return torch.einsum("te,ted->td", weights, torch.einsum("teh,ehd->ted", hidden, w_out)), logits

    def rewrite(x, gate, w_in, w_out):
        logits = F.linear(x, gate)
        probs = logits.softmax(-1)
        weights, chosen = probs.topk(2, dim=-1)
        weights = weights / probs.sum(-1, keepdim=True)  # here
        out = torch.zeros_like(x)
        for expert in range(gate.size(0)):
            token, slot = torch.where(chosen == expert)
            y = F.silu(x[token] @ w_in[expert]) @ w_out[expert]
            out.index_add_(0, token, y * weights[token, slot, None])
        return out, logits

    return (rewrite, (x, gate, w_in, w_out)), (reference, (x, gate, w_in, w_out))


def relative_position_direction():
    """A learned relative-position bias is looked up by query minus key rather than key minus query."""
    torch.manual_seed(123)
    table = _randomize(nn.Embedding(9, 3), 0.8)
    q, k, v = (torch.randn(2, 3, 11, 8) for _ in range(3))

    def reference(q, k, v):
        positions = torch.arange(q.size(2))
        buckets = (positions[None, :] - positions[:, None]).clamp(-4, 4) + 4
        scores = q @ k.mT + table(buckets).permute(2, 0, 1)
        return scores.softmax(-1) @ v

    def rewrite(q, k, v):
        steps = torch.arange(q.size(2))
        query_pos, key_pos = torch.meshgrid(steps, steps, indexing="ij")
        offset = query_pos - key_pos  # here
        bias = table.weight.T[:, (offset + 4).clamp(0, 8)]
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias[None], scale=1.0)

    return (rewrite, (q, k, v)), (reference, (q, k, v))


def shifted_window_roll_back():
    """Shifted-window mixing negates an odd window size before halving it, so it rolls one pixel too far."""
    torch.manual_seed(124)
    size = 3
    mixer = _randomize(nn.Linear(size * size, size * size))
    x = torch.randn(2, 6, 9, 4)

    def reference(x):
        shift = size // 2
        h = torch.roll(x, (-shift, -shift), (1, 2)).permute(0, 3, 1, 2)
        windows = F.unfold(h, size, stride=size).view(2, 4, size * size, -1)
        mixed = F.gelu(mixer(windows.mT)).mT.flatten(1, 2)
        h = F.fold(mixed, (6, 9), size, stride=size).permute(0, 2, 3, 1)
        return x + torch.roll(h, (shift, shift), (1, 2))

    def rewrite(x):
        b, height, width, c = x.shape
        h = x.roll(shifts=(-size // 2, -size // 2), dims=(1, 2))  # here
        h = h.view(b, height // size, size, width // size, size, c).permute(0, 1, 3, 5, 2, 4)
        h = F.gelu(mixer(h.flatten(-2))).unflatten(-1, (size, size))
        h = h.permute(0, 1, 4, 2, 5, 3).reshape(b, height, width, c)
        return x + h.roll(shifts=(size // 2, size // 2), dims=(1, 2))

    return (rewrite, (x,)), (reference, (x,))


def pixel_shuffle_axes():
    """A reshape-based pixel shuffle exchanges the two sub-pixel axes."""
    torch.manual_seed(125)
    expand = _randomize(nn.Conv2d(4, 20, 3, padding=1))
    finish = _randomize(nn.Conv2d(5, 3, 3, padding=1))
    reference = nn.Sequential(expand, nn.PixelShuffle(2), nn.ReLU(), finish).eval()
    x = torch.randn(2, 4, 6, 7)

    def rewrite(x):
        y = F.relu(expand(x))
        n, c, h, w = y.shape
        y = y.view(n, c // 4, 2, 2, h, w)
        y = torch.einsum("ncpqhw->nchqwp", y)  # here
        return finish(y.reshape(n, c // 4, 2 * h, 2 * w))

    return (rewrite, (x,)), (reference, (x,))


def in_place_activation_on_shortcut():
    """An in-place activation in a pre-activation unit overwrites the tensor kept for the shortcut."""
    torch.manual_seed(126)

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv1d(4, 10, 3, padding=1)
            self.conv1 = nn.Conv1d(10, 10, 3, padding=2, dilation=2)
            self.conv2 = nn.Conv1d(10, 10, 3, padding=1)

        def forward(self, x):
            x = self.stem(x)
            h = self.conv1(F.leaky_relu(x, 0.1))
            h = self.conv2(F.leaky_relu(h, 0.1))
            return torch.tanh(h + x)

    class LeanDecoder(Decoder):
        def forward(self, x):
            x = self.stem(x)
            h = F.leaky_relu(x, 0.1, inplace=True)  # here
            h = self.conv1(h)
            h = F.leaky_relu(h, 0.1, inplace=True)
            h = self.conv2(h)
            h += x
            return h.tanh_()

    reference = _randomize(Decoder(), 0.2)
    rewrite = LeanDecoder().eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 4, 18)
    return (rewrite, (x,)), (reference, (x,))


def ddim_velocity_step():
    """A DDIM sampler for a velocity model recovers the noise with the two coefficients exchanged."""
    torch.manual_seed(127)
    model = _randomize(nn.Sequential(nn.Linear(10, 28), nn.SiLU(), nn.Linear(28, 10)))
    alpha_bar = torch.cumprod(1 - torch.linspace(0.002, 0.12, 40), 0)
    sample = torch.randn(4, 10)
    schedule = ((36, 24), (24, 12), (12, 0))

    def reference(x, alpha_bar):
        for t, prev in schedule:
            velocity = model(x)
            clean = alpha_bar[t].sqrt() * x - (1 - alpha_bar[t]).sqrt() * velocity
            noise = (x - alpha_bar[t].sqrt() * clean) / (1 - alpha_bar[t]).sqrt()
            x = alpha_bar[prev].sqrt() * clean + (1 - alpha_bar[prev]).sqrt() * noise
        return x

    def rewrite(x, alpha_bar):
        alphas, sigmas = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        for t, prev in schedule:
            velocity = model(x)
            clean = alphas[t] * x - sigmas[t] * velocity
            noise = alphas[t] * x + sigmas[t] * velocity  # here
            x = alphas[prev] * clean + sigmas[prev] * noise
        return x

    return (rewrite, (sample, alpha_bar)), (reference, (sample, alpha_bar))


def timestep_embedding_spacing():
    """A sinusoidal timestep embedding spaces its frequencies with a denominator that is off by one."""
    torch.manual_seed(128)
    mlp = _randomize(nn.Sequential(nn.Linear(32, 20), nn.SiLU(), nn.Linear(20, 20)))
    timesteps = torch.tensor([1.0, 7.0, 22.0, 41.0, 63.0])

    def reference(timesteps):
        freqs = torch.exp(-math.log(10000) * torch.arange(16, dtype=timesteps.dtype) / 16)
        angles = timesteps[:, None] * freqs[None]
        return mlp(torch.cat((angles.cos(), angles.sin()), dim=-1))

    def embed(timesteps, dim, max_period=10000.0):
        half = dim // 2
        exponent = torch.arange(half, dtype=timesteps.dtype) / (half - 1)  # here
        angles = torch.outer(timesteps, max_period**-exponent)
        return torch.hstack((angles.cos(), angles.sin()))

    def rewrite(timesteps):
        return mlp(embed(timesteps, 32))

    return (rewrite, (timesteps,)), (reference, (timesteps,))


def row_parallel_bias():
    """A tensor-parallel MLP adds the output bias on every shard before the partial results are summed."""
    torch.manual_seed(129)
    up, down = _randomize(nn.Linear(16, 48)), _randomize(nn.Linear(48, 16))
    norm = _randomize(nn.LayerNorm(16))
    x = torch.randn(2, 6, 16)

    def reference(x):
        return norm(x + down(F.gelu(up(x))))

    def shard_forward(x, rank):
        rows = slice(rank * 16, (rank + 1) * 16)
        hidden = F.gelu(F.linear(x, up.weight[rows], up.bias[rows]))
        return F.linear(hidden, down.weight[:, rows], down.bias)  # here

    def rewrite(x):
        partials = [shard_forward(x, rank) for rank in range(3)]
        return norm(x + torch.stack(partials).sum(0))

    return (rewrite, (x,)), (reference, (x,))


def packed_int4_nibble_order():
    """A vectorised 4-bit dequantiser reads the high nibble of each byte first."""
    torch.manual_seed(130)
    packed = torch.randint(256, (12, 16), dtype=torch.uint8)
    scales, zeros = torch.rand(12, 4) * 0.05 + 0.02, torch.randint(6, 10, (12, 4))
    x = torch.randn(5, 32)

    def reference(x, packed, scales, zeros):
        codes = torch.zeros(12, 32, dtype=torch.int64)
        codes[:, 0::2] = packed % 16
        codes[:, 1::2] = packed // 16
        group = torch.arange(32) // 8
        return F.linear(x, (codes - zeros[:, group]) * scales[:, group])

    def rewrite(x, packed, scales, zeros):
        low, high = packed & 0xF, packed >> 4
        codes = torch.stack((high, low), dim=-1)  # here
        codes = codes.view(12, 4, 8).to(x.dtype)
        weight = (codes - zeros[..., None]) * scales[..., None]
        return x @ weight.flatten(1).T

    return (rewrite, (x, packed, scales, zeros)), (reference, (x, packed, scales, zeros))


def chunked_retention_carry():
    """Chunked retention decays the carried state by one step per chunk instead of one per token."""
    torch.manual_seed(131)
    q, k, v = (torch.randn(3, 16, 8) * 0.6 for _ in range(3))
    gamma = torch.tensor([0.8, 0.9, 0.96])

    def decay_matrix(gamma, length):
        steps = torch.arange(length)
        return (gamma[:, None, None] ** (steps[:, None] - steps).clamp(min=0)).tril()

    def reference(q, k, v, gamma):
        return (q @ k.mT * decay_matrix(gamma, q.size(1))) @ v

    def rewrite(q, k, v, gamma, size=4):
        g = gamma[:, None, None]
        steps = torch.arange(size)[:, None]
        local = decay_matrix(gamma, size)
        state, outputs = q.new_zeros(3, 8, 8), []
        for qc, kc, vc in zip(q.split(size, 1), k.split(size, 1), v.split(size, 1), strict=True):
            inner = (qc @ kc.mT * local) @ vc
            cross = (qc * g ** (steps + 1)) @ state
            outputs.append(inner + cross)
            fresh = (kc * g ** (size - 1 - steps)).mT @ vc
            state = state * g + fresh  # here
        return torch.cat(outputs, 1)

    return (rewrite, (q, k, v, gamma)), (reference, (q, k, v, gamma))


def streaming_conv_cache():
    """A streaming causal convolution keeps the oldest frames of its window as the cache."""
    torch.manual_seed(132)
    conv = _randomize(nn.Conv1d(6, 6, 4, groups=6), 0.5)
    out_proj = _randomize(nn.Linear(6, 10))
    x = torch.randn(2, 6, 15)

    def reference(x):
        return out_proj(F.silu(conv(F.pad(x, (3, 0)))).mT)

    def step(chunk, cache):
        window = torch.cat((cache, chunk), dim=-1)
        cache = window[..., :3]  # here
        return out_proj(F.silu(conv(window)).mT), cache

    def rewrite(x):
        cache, pieces = x.new_zeros(2, 6, 3), []
        for chunk in x.split(5, dim=-1):
            y, cache = step(chunk, cache)
            pieces.append(y)
        return torch.cat(pieces, dim=1)

    return (rewrite, (x,)), (reference, (x,))


def batch_norm_running_variance():
    """A hand-written training-mode batch norm tracks the biased variance in its running statistics."""
    torch.manual_seed(133)
    x = torch.randn(4, 7, 3) * 1.7 + 0.4
    args = (x, 1 + 0.3 * torch.randn(7), torch.randn(7), torch.randn(7) * 0.2, torch.rand(7) + 0.5)

    def reference(x, weight, bias, running_mean, running_var):
        running_mean, running_var = running_mean.clone(), running_var.clone()
        y = F.batch_norm(x, running_mean, running_var, weight, bias, training=True, momentum=0.1)
        return {"output": y, "mean": running_mean, "var": running_var}

    def rewrite(x, weight, bias, running_mean, running_var):
        var, mean = torch.var_mean(x, dim=(0, 2), correction=0)
        normed = (x - mean[:, None]) * torch.rsqrt(var[:, None] + 1e-5)
        y = normed * weight[:, None] + bias[:, None]
        new_mean = 0.9 * running_mean + 0.1 * mean
        new_var = 0.9 * running_var + 0.1 * var  # here
        return {"output": y, "mean": new_mean, "var": new_var}

    return (rewrite, args), (reference, args)


def rotary_positions_in_bfloat16():
    """Rotary attention passes its large position ids through bfloat16 for no reason."""
    torch.manual_seed(134)
    q, k, v = (torch.randn(1, 2, 14, 16) for _ in range(3))
    position_ids = torch.arange(600, 614)
    inv_freq = 10000 ** -(torch.arange(0, 16, 2) / 16)

    def reference(q, k, v, position_ids, inv_freq):
        angles = (position_ids[:, None] * inv_freq).repeat(1, 2)
        q, k = (t * angles.cos() + _rotate_half(t) * angles.sin() for t in (q, k))
        return (q @ k.mT / 4).softmax(-1) @ v

    def rotate(x, cos, sin):
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def rewrite(q, k, v, position_ids, inv_freq):
        positions = position_ids.to(torch.bfloat16)  # here
        angles = positions[:, None] * inv_freq[None, :]
        cos, sin = angles.cos(), angles.sin()
        return F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v)

    args = (q, k, v, position_ids, inv_freq)
    return (rewrite, args), (reference, args)


def residual_stream_in_half():
    """A fused add-and-normalise helper stores the residual stream of a float32 model in float16."""
    torch.manual_seed(135)
    blocks = [
        (1 + 0.2 * torch.randn(24), torch.randn(40, 24) * 0.2, torch.randn(24, 40) * 0.2) for _ in range(3)
    ]
    final = 1 + 0.2 * torch.randn(24)
    x = torch.randn(2, 7, 24) * 4

    def reference(x, blocks, final):
        for gain, up, down in blocks:
            x = x + F.linear(F.gelu(F.linear(_rms_norm(x, gain), up)), down)
        return _rms_norm(x, final)

    def add_norm(hidden, residual, gain):
        total = hidden + residual
        normed = F.rms_norm(total, (24,), gain, 1e-6)
        return normed, total.half()  # here

    def rewrite(x, blocks, final):
        residual = torch.zeros_like(x)
        for gain, up, down in blocks:
            x, residual = add_norm(x, residual, gain)
            x = F.gelu(x @ up.T) @ down.T
        return add_norm(x, residual, final)[0]

    return (rewrite, (x, blocks, final)), (reference, (x, blocks, final))


def encoder_layer_gelu_variant():
    """A functional port of a transformer encoder layer uses the sigmoid approximation of GELU."""
    torch.manual_seed(136)
    layer = nn.TransformerEncoderLayer(24, 4, 40, 0.0, "gelu", batch_first=True, norm_first=True)
    _randomize(layer, 0.2)
    x = torch.randn(2, 9, 24)

    def rewrite(x):
        attn = layer.self_attn
        qkv = F.linear(layer.norm1(x), attn.in_proj_weight, attn.in_proj_bias)
        q, k, v = (_split_heads(t, 4) for t in qkv.chunk(3, -1))
        probs = torch.softmax(q @ k.mT / math.sqrt(6), dim=-1)
        x = x + attn.out_proj(_merge_heads(probs @ v))
        h = layer.linear1(layer.norm2(x))
        h = h * torch.sigmoid(1.702 * h)  # here
        return x + layer.linear2(h)

    return (rewrite, (x,)), (layer, (x,))


def distillation_teacher_temperature():
    """A hand-written distillation loss softens the student but not the teacher."""
    torch.manual_seed(137)
    student, teacher = torch.randn(10, 15) * 2, torch.randn(10, 15) * 3
    labels = torch.randint(15, (10,))
    temperature = 2.5

    def reference(student, teacher, labels):
        log_q, p = F.log_softmax(student / temperature, -1), F.softmax(teacher / temperature, -1)
        soft = F.kl_div(log_q, p, reduction="batchmean") * temperature**2
        hard = F.cross_entropy(student, labels)
        return 0.7 * soft + 0.3 * hard, {"soft": soft, "hard": hard}

    def rewrite(student, teacher, labels):
        hard = (student.logsumexp(-1) - student[torch.arange(len(labels)), labels]).mean()
        log_q = (student / temperature).log_softmax(-1)
        log_p = teacher.log_softmax(-1)  # here
        per_row = (log_p.exp() * (log_p - log_q)).sum(-1)
        soft = temperature**2 * per_row.mean()
        return torch.lerp(hard, soft, 0.7), {"soft": soft, "hard": hard}

    return (rewrite, (student, teacher, labels)), (reference, (student, teacher, labels))


def advantage_episode_boundary():
    """A recursive advantage estimate lets its trace run across the end of an episode."""
    torch.manual_seed(138)
    rewards, values = torch.randn(8, 3), torch.randn(9, 3)
    done = torch.zeros(8, 3)
    done[2, 0] = done[4, 1] = done[5, 0] = 1.0
    gamma, lam = 0.97, 0.9

    def reference(rewards, values, done):
        deltas = rewards + gamma * values[1:] * (1 - done) - values[:-1]
        episode = done.cumsum(0) - done
        steps = torch.arange(8, dtype=rewards.dtype)
        discount = ((gamma * lam) ** (steps[None, :] - steps[:, None])).triu()
        same_episode = episode[:, None] == episode[None, :]
        advantages = (discount[..., None] * same_episode * deltas[None]).sum(1)
        return advantages, advantages + values[:-1]

    def rewrite(rewards, values, done):
        advantages, running = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
        for t in reversed(range(len(rewards))):
            alive = 1 - done[t]
            delta = rewards[t] + gamma * values[t + 1] * alive - values[t]
            running = delta + gamma * lam * running  # here
            advantages[t] = running
        return advantages, advantages + values[:-1]

    return (rewrite, (rewards, values, done)), (reference, (rewards, values, done))


def transposed_conv_kernel_flip():
    """A transposed convolution written as zero insertion and convolution flips only one kernel axis."""
    torch.manual_seed(139)
    deconv = _randomize(nn.ConvTranspose2d(5, 3, 4, stride=2, padding=1))
    reference = nn.Sequential(deconv, nn.Tanh()).eval()
    x = torch.randn(2, 5, 5, 6)

    def rewrite(x):
        n, c, h, w = x.shape
        spread = x.new_zeros(n, c, 2 * h - 1, 2 * w - 1)
        spread[:, :, ::2, ::2] = x
        kernel = deconv.weight.transpose(0, 1)
        kernel = kernel.flip(-1)  # here
        return torch.tanh(F.conv2d(spread, kernel, deconv.bias, padding=2))

    return (rewrite, (x,)), (reference, (x,))


def last_token_pooling_left_padding():
    """A batched sentence encoder finds the last token by counting, which fails under left padding."""
    torch.manual_seed(140)
    tokens = _randomize(nn.Embedding(40, 18), 0.8)
    mlp = _randomize(nn.Sequential(nn.Linear(18, 18), nn.Tanh()))
    score = _randomize(nn.Linear(18, 6))
    ids = torch.randint(1, 40, (4, 10))
    mask = (torch.arange(10) >= torch.tensor([0, 3, 1, 4])[:, None]).long()
    ids = ids * mask

    def encode(ids, mask):
        return mlp((tokens(ids) * mask[..., None]).cumsum(1) * 0.4)

    def reference(ids, mask):
        hidden = encode(ids, mask)
        pooled = torch.stack([row[keep.bool()][-1] for row, keep in zip(hidden, mask, strict=True)])
        return F.normalize(score(pooled), dim=-1)

    def rewrite(ids, mask):
        hidden = encode(ids, mask)
        last = mask.sum(dim=1) - 1  # here
        pooled = score(hidden[torch.arange(ids.size(0)), last])
        return pooled / pooled.norm(dim=-1, keepdim=True)

    return (rewrite, (ids, mask)), (reference, (ids, mask))
