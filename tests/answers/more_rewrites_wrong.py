"""PyTorch rewrites of PyTorch references, each with one mistake on one marked line.

Every public function returns ``(rewrite_fn, rewrite_args), (reference_fn, reference_args)``.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def _trained(module):
    """Move every parameter and running statistic off its initial value, and switch to eval mode."""
    with torch.no_grad():
        for param in module.parameters():
            param.add_(0.15 * torch.randn_like(param))
        for name, buffer in module.named_buffers():
            if name.endswith("running_mean"):
                buffer.normal_(0.0, 0.5)
            elif name.endswith("running_var"):
                buffer.uniform_(0.4, 1.8)
    return module.eval()


def _weight(*shape):
    return torch.randn(*shape) / math.sqrt(shape[-1])


def _split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _join_heads(x):
    return x.transpose(1, 2).flatten(2)


def _rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def grouped_query_einsum():
    """Grouped-query attention by einsum over unexpanded keys, against SDPA with enable_gqa."""
    torch.manual_seed(101)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj = nn.Linear(32, 48, bias=False)
            self.k_proj = nn.Linear(32, 16, bias=False)
            self.v_proj = nn.Linear(32, 16, bias=False)
            self.o_proj = nn.Linear(48, 32, bias=False)

        def forward(self, x):
            q = _split_heads(self.q_proj(x), 6)
            k = _split_heads(self.k_proj(x), 2)
            v = _split_heads(self.v_proj(x), 2)
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return self.o_proj(_join_heads(out))

    class GroupedAttention(Attention):
        def forward(self, x):
            batch, length, _ = x.shape
            q = self.q_proj(x).view(batch, length, 2, 3, 8)
            k = self.k_proj(x).view(batch, length, 2, 8)
            v = self.v_proj(x).view(batch, length, 2, 8)
            scores = torch.einsum("bskgd,btkd->bkgst", q, k) / math.sqrt(8)
            future = torch.ones(length, length, dtype=torch.bool).triu(1)
            probs = scores.masked_fill(future, -math.inf).softmax(-1)
            out = torch.einsum("bkgst,btkd->bsgkd", probs, v)  # here
            return self.o_proj(out.reshape(batch, length, -1))

    reference = _trained(Attention())
    rewrite = GroupedAttention().eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 10, 32)
    return (rewrite, (x,)), (reference, (x,))


def cached_decoding_with_rotary():
    """Prefill followed by token-by-token decoding with a key-value cache, against one causal pass."""
    torch.manual_seed(102)

    def rope(x, positions):
        inv_freq = 10000.0 ** (-torch.arange(0, 8, 2, dtype=x.dtype) / 8)
        angles = (positions[:, None] * inv_freq).repeat(1, 2)
        return x * angles.cos() + _rotate_half(x) * angles.sin()

    def full(x, wq, wk, wv, wo):
        positions = torch.arange(x.shape[1])
        q, k, v = (_split_heads(F.linear(x, w), 4) for w in (wq, wk, wv))
        out = F.scaled_dot_product_attention(rope(q, positions), rope(k, positions), v, is_causal=True)
        return F.linear(_join_heads(out), wo)

    def incremental(x, wq, wk, wv, wo):
        keys, values, outputs = [], [], []
        seen = 0
        for piece in x.split([6, 1, 1, 1], dim=1):
            new = piece.shape[1]
            positions = torch.arange(new) + len(keys)  # here
            q = rope(_split_heads(F.linear(piece, wq), 4), positions)
            keys.append(rope(_split_heads(F.linear(piece, wk), 4), positions))
            values.append(_split_heads(F.linear(piece, wv), 4))
            k, v = torch.cat(keys, dim=2), torch.cat(values, dim=2)
            out = F.scaled_dot_product_attention(q, k, v, is_causal=seen == 0)
            outputs.append(F.linear(_join_heads(out), wo))
            seen += new
        return torch.cat(outputs, dim=1)

    args = (torch.randn(2, 9, 32), *(_weight(32, 32) for _ in range(4)))
    return (incremental, args), (full, args)


def split_key_attention():
    """Attention over key partitions merged through their log-sum-exps, against plain attention."""
    torch.manual_seed(103)

    def plain(q, k, v):
        scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
        return scores.softmax(-1) @ v

    def partition(q, k, v):
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        peak = scores.amax(-1, keepdim=True)
        weights = torch.exp(scores - peak)
        total = weights.sum(-1, keepdim=True)
        out = weights @ v / total
        lse = peak + torch.log2(total)  # here
        return out, lse

    def split(q, k, v):
        parts = [partition(q, kp, vp) for kp, vp in zip(k.split(8, 2), v.split(8, 2), strict=True)]
        outs = torch.stack([out for out, _ in parts])
        shares = torch.stack([lse for _, lse in parts]).softmax(0)
        return (shares * outs).sum(0)

    args = (torch.randn(2, 3, 4, 16), torch.randn(2, 3, 28, 16), torch.randn(2, 3, 28, 16))
    return (split, args), (plain, args)


def inverted_residual_folded():
    """An inverted residual block with its batch norms folded into the convolutions, against the block."""
    torch.manual_seed(104)
    block = _trained(
        nn.Sequential(
            nn.Conv2d(6, 18, 1, bias=False),
            nn.BatchNorm2d(18),
            nn.ReLU6(),
            nn.Conv2d(18, 18, 3, padding=1, groups=18),
            nn.BatchNorm2d(18),
            nn.ReLU6(),
            nn.Conv2d(18, 6, 1, bias=False),
            nn.BatchNorm2d(6),
        )
    )

    def unfolded(x):
        return x + block(x)

    def conv_bn(x, conv, bn):
        gain = bn.weight * torch.rsqrt(bn.running_var + bn.eps)
        weight = conv.weight * gain.view(-1, 1, 1, 1)
        bias = bn.bias - bn.running_mean * gain
        if conv.bias is not None:
            bias = bias + conv.bias  # here
        return F.conv2d(x, weight, bias, padding=conv.padding, groups=conv.groups)

    def folded(x):
        h = F.relu6(conv_bn(x, block[0], block[1]))
        h = F.relu6(conv_bn(h, block[3], block[4]))
        return x + conv_bn(h, block[6], block[7])

    x = torch.randn(2, 6, 8, 8)
    return (folded, (x,)), (unfolded, (x,))


def two_adapters_merged():
    """Two weighted low-rank adapters concatenated and merged into a weight, against running them apart."""
    torch.manual_seed(105)
    mix, alpha = (0.7, 0.4), 8.0

    def separate(x, weight, bias, downs, ups):
        out = F.linear(x, weight, bias)
        for share, down, up in zip(mix, downs, ups, strict=True):
            out = out + F.linear(F.linear(x, down), up) * (share * alpha / down.shape[0])
        return F.gelu(out)

    def merged(x, weight, bias, downs, ups):
        scales = [share * alpha / down.shape[0] for share, down in zip(mix, downs, strict=True)]
        all_down = torch.cat([down * s for down, s in zip(downs, scales, strict=True)], dim=0)
        all_up = torch.cat([up * share for up, share in zip(ups, mix, strict=True)], dim=1)  # here
        return F.gelu(F.linear(x, torch.addmm(weight, all_up, all_down), bias))

    downs = (_weight(4, 24), _weight(2, 24))
    ups = (0.2 * torch.randn(20, 4), 0.2 * torch.randn(20, 2))
    args = (torch.randn(3, 7, 24), _weight(20, 24), torch.randn(20), downs, ups)
    return (merged, args), (separate, args)


def gru_with_hoisted_projection():
    """A GRU whose input projection is hoisted out of the time loop, against nn.GRU."""
    torch.manual_seed(106)
    gru = _trained(nn.GRU(10, 12, batch_first=True))

    def unrolled(x, h0):
        projected = F.linear(x, gru.weight_ih_l0, gru.bias_ih_l0)
        h = h0[0]
        states = []
        for step in projected.unbind(1):
            x_r, x_z, x_n = step.chunk(3, dim=-1)
            h_r, h_z, h_n = F.linear(h, gru.weight_hh_l0, gru.bias_hh_l0).chunk(3, dim=-1)
            reset = torch.sigmoid(x_r + h_r)
            update = torch.sigmoid(x_z + h_z)
            candidate = torch.tanh(x_n + reset * h_n)
            h = torch.lerp(h, candidate, update)  # here
            states.append(h)
        return torch.stack(states, dim=1), h[None]

    args = (torch.randn(3, 5, 10), torch.randn(1, 3, 12))
    return (unrolled, args), (gru, args)


def masked_lstm_classifier():
    """An LSTM classifier that masks padded steps, against one that packs its sequences."""
    torch.manual_seed(107)

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(30, 8)
            self.lstm = nn.LSTM(8, 12, batch_first=True)
            self.head = nn.Linear(12, 4)

        def forward(self, tokens, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, batch_first=True)
            _, (h, _) = self.lstm(packed)
            return self.head(h[-1])

    class Masked(Packed):
        def forward(self, tokens, lengths):
            x = self.embed(tokens)
            weight = torch.cat((self.lstm.weight_ih_l0, self.lstm.weight_hh_l0), dim=1)
            bias = self.lstm.bias_ih_l0 + self.lstm.bias_hh_l0
            h = x.new_zeros(x.shape[0], 12)
            c = torch.zeros_like(h)
            for t in range(x.shape[1]):
                i, f, g, o = F.linear(torch.cat((x[:, t], h), dim=1), weight, bias).chunk(4, dim=1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                alive = (lengths >= t).unsqueeze(1)  # here
                h = torch.where(alive, o.sigmoid() * c.tanh(), h)
            return self.head(h)

    reference = _trained(Packed())
    rewrite = Masked().eval()
    rewrite.load_state_dict(reference.state_dict())
    args = (torch.randint(0, 30, (4, 6)), torch.tensor([6, 5, 3, 2]))
    return (rewrite, args), (reference, args)


def chunked_language_model_loss():
    """A next-token loss that builds the logits a few rows at a time, against F.cross_entropy."""
    torch.manual_seed(108)

    def whole(hidden, head, labels):
        logits = F.linear(hidden, head)[:, :-1]
        return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], ignore_index=-100)

    def chunked(hidden, head, labels):
        rows = hidden[:, :-1].flatten(0, 1)
        targets = labels[:, 1:].flatten()
        count = (labels != -100).sum()  # here
        total = hidden.new_zeros(())
        for part, target in zip(rows.split(12), targets.split(12), strict=True):
            logits = part @ head.T
            picked = logits.gather(1, target.clamp_min(0)[:, None]).squeeze(1)
            total = total + ((logits.logsumexp(1) - picked) * (target != -100)).sum()
        return total / count

    labels = torch.randint(0, 50, (3, 12))
    labels[0, 9:] = -100
    labels[2, 6:] = -100
    args = (torch.randn(3, 12, 16), _weight(50, 16), labels)
    return (chunked, args), (whole, args)


def adamw_steps():
    """Three hand-written AdamW steps, against torch.optim.AdamW."""
    torch.manual_seed(109)
    lr, beta1, beta2, eps, decay = 0.05, 0.9, 0.95, 1e-8, 0.1

    def library(weight, grads):
        param = nn.Parameter(weight.clone())
        optimiser = torch.optim.AdamW([param], lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
        for grad in grads:
            param.grad = grad.clone()
            optimiser.step()
        return param.detach()

    def manual(weight, grads):
        mean = torch.zeros_like(weight)
        square = torch.zeros_like(weight)
        for step, grad in enumerate(grads, start=1):
            mean = beta1 * mean + (1 - beta1) * grad
            square = beta2 * square + (1 - beta2) * grad * grad
            step_size = lr / (1 - beta1**step)
            denominator = square.sqrt() / (1 - beta2**step) + eps  # here
            weight = weight * (1 - lr * decay) - step_size * mean / denominator
        return weight

    args = (_weight(12, 10), torch.randn(3, 12, 10))
    return (manual, args), (library, args)


def clipped_nesterov_training():
    """Hand-written gradient clipping and Nesterov momentum on a small network, against torch.optim.SGD."""
    torch.manual_seed(110)
    lr, momentum, max_norm = 0.2, 0.9, 0.5

    def loss_of(params, x, y):
        w1, b1, w2 = params
        return F.mse_loss(F.linear(torch.tanh(F.linear(x, w1, b1)), w2), y)

    def library(x, y, *initial):
        params = [p.detach().clone().requires_grad_() for p in initial]
        optimiser = torch.optim.SGD(params, lr=lr, momentum=momentum, nesterov=True)
        for _ in range(2):
            optimiser.zero_grad()
            with torch.enable_grad():
                loss_of(params, x, y).backward()
            nn.utils.clip_grad_norm_(params, max_norm)
            optimiser.step()
        return tuple(p.detach() for p in params)

    def manual(x, y, *initial):
        params = [p.detach().clone().requires_grad_() for p in initial]
        velocities = [torch.zeros_like(p) for p in params]
        for _ in range(2):
            with torch.enable_grad():
                grads = torch.autograd.grad(loss_of(params, x, y), params)
            norms = torch.stack([g.norm() for g in grads])
            total_norm = norms.sum()  # here
            shrink = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
            with torch.no_grad():
                for param, grad, velocity in zip(params, grads, velocities, strict=True):
                    clipped = grad * shrink
                    velocity.mul_(momentum).add_(clipped)
                    param.sub_(clipped + momentum * velocity, alpha=lr)
        return tuple(p.detach() for p in params)

    args = (torch.randn(8, 6), torch.randn(8, 3), _weight(10, 6), 0.3 * torch.randn(10), _weight(3, 10))
    return (manual, args), (library, args)


def offset_rms_norm_backward():
    """An RMS norm with a (1 + weight) gain and a hand-written backward pass, against autograd."""
    torch.manual_seed(111)

    class FusedNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            normed = x * rstd
            ctx.save_for_backward(normed, weight, rstd)
            return normed * (1 + weight)

        @staticmethod
        def backward(ctx, grad):
            normed, weight, rstd = ctx.saved_tensors
            grad_weight = (grad * normed).sum((0, 1))
            grad_normed = grad * weight  # here
            along = (grad_normed * normed).mean(-1, keepdim=True)
            return rstd * (grad_normed - normed * along), grad_weight

    @torch.enable_grad()
    def fused(x, weight, upstream):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = FusedNorm.apply(x, weight)
        return out.detach(), *torch.autograd.grad(out, (x, weight), upstream)

    @torch.enable_grad()
    def automatic(x, weight, upstream):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = F.rms_norm(x, weight.shape, 1 + weight, eps=1e-6)
        return out.detach(), *torch.autograd.grad(out, (x, weight), upstream)

    args = (torch.randn(2, 6, 24), 0.4 * torch.randn(24), torch.randn(2, 6, 24))
    return (fused, args), (automatic, args)


def recomputing_swiglu_backward():
    """A SwiGLU feed-forward layer that recomputes its activation in the backward pass, against autograd."""
    torch.manual_seed(112)

    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return gate * torch.sigmoid(gate) * up

        @staticmethod
        def backward(ctx, grad):
            gate, up = ctx.saved_tensors
            sig = torch.sigmoid(gate)
            act = gate * sig
            grad_up = grad * act
            slope = sig + act * (1 - act)  # here
            return grad * up * slope, grad_up

    @torch.enable_grad()
    def gradients(glu, x, target, weights):
        leaves = {name: w.detach().requires_grad_() for name, w in weights.items()}
        hidden = glu(F.linear(x, leaves["gate"]), F.linear(x, leaves["up"]))
        loss = F.mse_loss(F.linear(hidden, leaves["down"]), target)
        grads = torch.autograd.grad(loss, list(leaves.values()))
        return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}

    def fused(x, target, gate, up, down):
        return gradients(SwiGLU.apply, x, target, {"gate": gate, "up": up, "down": down})

    def automatic(x, target, gate, up, down):
        return gradients(lambda g, u: F.silu(g) * u, x, target, {"gate": gate, "up": up, "down": down})

    args = (torch.randn(10, 16), torch.randn(10, 16), _weight(40, 16), _weight(40, 16), _weight(16, 40))
    return (fused, args), (automatic, args)


def ddim_as_euler():
    """A deterministic DDIM sampler restated as Euler steps in sigma space, against the usual form."""
    torch.manual_seed(113)
    net = _trained(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 3, padding=1)))
    schedule = [(40, 28), (28, 14), (14, 0)]

    def ddim(x, betas):
        alphas = torch.cumprod(1 - betas, dim=0)
        for now, then in schedule:
            noise = net(x)
            clean = (x - (1 - alphas[now]).sqrt() * noise) / alphas[now].sqrt()
            x = alphas[then].sqrt() * clean + (1 - alphas[then]).sqrt() * noise
        return x

    def euler(x, betas):
        alphas = torch.cumprod(1 - betas, dim=0)
        sigmas = ((1 - alphas) / alphas).sqrt()
        sample = x * (1 + sigmas[schedule[0][0]] ** 2).sqrt()
        for now, then in schedule:
            model_input = sample / (1 + sigmas[then] ** 2).sqrt()  # here
            sample = sample + net(model_input) * (sigmas[then] - sigmas[now])
        return sample / (1 + sigmas[schedule[-1][1]] ** 2).sqrt()

    args = (torch.randn(2, 3, 6, 6), torch.linspace(0.002, 0.08, 48))
    return (euler, args), (ddim, args)


def timestep_conditioned_block():
    """A timestep-modulated MLP block in functional form, against its module form."""
    torch.manual_seed(114)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.time = nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 60))
            self.norm = nn.LayerNorm(20, elementwise_affine=False, eps=1e-6)
            self.mlp = nn.Sequential(nn.Linear(20, 40), nn.GELU("tanh"), nn.Linear(40, 20))

        def forward(self, x, t):
            angles = t[:, None] * torch.exp(-math.log(10000) * torch.arange(8, dtype=t.dtype) / 8)
            shift, scale, gate = self.time(torch.cat((angles.cos(), angles.sin()), -1)).chunk(3, -1)
            h = self.norm(x) * (1 + scale[:, None]) + shift[:, None]
            return x + gate[:, None] * self.mlp(h)

    block = _trained(Block())

    def features(t, half):
        exponents = torch.linspace(0, 1, half, dtype=t.dtype)  # here
        angles = torch.outer(t, 10000.0**-exponents)
        return torch.hstack((torch.cos(angles), torch.sin(angles)))

    def functional(x, t):
        shift, scale, gate = block.time(features(t, 8)).view(-1, 3, 1, 20).unbind(1)
        h = torch.addcmul(shift, F.layer_norm(x, (20,), eps=1e-6), 1 + scale)
        return torch.addcmul(x, gate, block.mlp(h))

    args = (torch.randn(3, 9, 20), torch.tensor([3.0, 17.0, 42.0]))
    return (functional, args), (block, args)


def spectrogram_by_convolution():
    """A log filter-bank spectrogram computed by a strided convolution, against torch.stft."""
    torch.manual_seed(115)
    size, hop = 16, 4

    def with_stft(wave, bank):
        window = torch.hann_window(size, dtype=wave.dtype)
        power = torch.stft(wave, size, hop, window=window, return_complex=True).abs() ** 2
        return torch.log10((bank @ power).clamp_min(1e-10))

    def with_conv(wave, bank):
        n = torch.arange(size, dtype=wave.dtype)
        window = 0.5 - 0.5 * torch.cos(2 * math.pi * n / (size - 1))  # here
        phase = 2 * math.pi / size * torch.outer(n[: size // 2 + 1], n)
        kernels = torch.cat((phase.cos(), -phase.sin())) * window
        padded = F.pad(wave[:, None], (size // 2, size // 2), mode="reflect")
        real, imag = F.conv1d(padded, kernels[:, None], stride=hop).chunk(2, dim=1)
        energy = torch.einsum("mf,bft->bmt", bank, real * real + imag * imag)
        return energy.clamp_min(1e-10).log10()

    args = (torch.randn(2, 64), torch.rand(5, 9))
    return (with_conv, args), (with_stft, args)


def advantages_from_lambda_returns():
    """Advantages obtained from lambda-returns, against the generalised advantage recursion."""
    torch.manual_seed(116)
    gamma, lam = 0.97, 0.9

    def recursion(rewards, values, dones):
        running = torch.zeros_like(rewards[0])
        advantages = torch.zeros_like(rewards)
        for t in reversed(range(len(rewards))):
            going = 1 - dones[t]
            delta = rewards[t] + gamma * going * values[t + 1] - values[t]
            running = delta + gamma * lam * going * running
            advantages[t] = running
        return {"advantages": advantages, "returns": advantages + values[:-1]}

    def lambda_returns(rewards, values, dones):
        discounts = gamma * (1 - dones)
        one_step = rewards + (1 - lam) * discounts * values[1:]
        collected = [values[-1]]
        for t in range(len(rewards) - 1, -1, -1):
            collected.append(one_step[t] + lam * gamma * collected[-1])  # here
        returns = torch.stack(collected[:0:-1])
        return {"advantages": returns - values[:-1], "returns": returns}

    dones = torch.zeros(8, 4)
    dones[2, 1] = dones[5, 0] = dones[4, 3] = 1.0
    args = (torch.randn(8, 4), torch.randn(9, 4), dones)
    return (lambda_returns, args), (recursion, args)


def squashed_gaussian_policy():
    """A squashed Gaussian policy with a closed-form log-density, against torch.distributions."""
    torch.manual_seed(117)
    trunk = _trained(nn.Sequential(nn.Linear(9, 24), nn.ReLU(), nn.Linear(24, 6)))

    def with_distributions(obs, noise, limit):
        mean, log_std = trunk(obs).chunk(2, dim=-1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-3, 0).exp(), validate_args=False)
        raw = normal.loc + normal.scale * noise
        squashed = torch.tanh(raw)
        log_prob = normal.log_prob(raw) - torch.log(limit * (1 - squashed**2))
        return squashed * limit, log_prob.sum(-1)

    def closed_form(obs, noise, limit):
        out = trunk(obs)
        log_std = out[:, 3:].clamp(-3, 0)
        raw = torch.addcmul(out[:, :3], log_std.exp(), noise)
        gaussian = -(0.5 * noise.square() + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)
        log_det = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # here
        return limit * raw.tanh(), gaussian - log_det.sum(-1)

    args = (torch.randn(6, 9), 0.7 * torch.randn(6, 3), torch.tensor([2.0, 0.4, 3.0]))
    return (closed_form, args), (with_distributions, args)


def shifted_window_mixing():
    """Cyclically shifted window attention batched over windows, against a loop over the windows."""
    torch.manual_seed(118)
    window = 3
    attention = _trained(nn.MultiheadAttention(12, 2, batch_first=True))

    def looped(x):
        shift = window // 2
        moved = torch.roll(x, (-shift, -shift), (1, 2))
        out = torch.zeros_like(x)
        for top in range(0, x.shape[1], window):
            for left in range(0, x.shape[2], window):
                tokens = moved[:, top : top + window, left : left + window].flatten(1, 2)
                mixed, _ = attention(tokens, tokens, tokens)
                out[:, top : top + window, left : left + window] = mixed.unflatten(1, (window, window))
        return x + torch.roll(out, (shift, shift), (1, 2))

    def batched(x):
        b, h, w, c = x.shape
        moved = x.roll((-window // 2, -window // 2), (1, 2))  # here
        tiles = moved.view(b, h // window, window, w // window, window, c).transpose(2, 3)
        qkv = F.linear(tiles.reshape(-1, window**2, c), attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = (_split_heads(part, 2) for part in qkv.chunk(3, -1))
        mixed = attention.out_proj(_join_heads(F.scaled_dot_product_attention(q, k, v)))
        mixed = mixed.view(tiles.shape).transpose(2, 3).reshape(b, h, w, c)
        return x + mixed.roll((window // 2, window // 2), (1, 2))

    x = torch.randn(2, 6, 6, 12)
    return (batched, (x,)), (looped, (x,))


def position_table_resize():
    """A position table resized by gathering and blending along each axis, against F.interpolate."""
    torch.manual_seed(119)

    def library(tokens, table):
        grid = table[1:].T.reshape(1, -1, 4, 4)
        grid = F.interpolate(grid, size=(7, 6), mode="bilinear", align_corners=False)
        return tokens + torch.cat((table[:1], grid[0].flatten(1).T))

    def stretch(grid, size):
        old = grid.shape[0]
        source = (torch.arange(size, dtype=grid.dtype) + 0.5) * (old / size) - 0.5  # here
        low = source.long()
        high = (low + 1).clamp(max=old - 1)
        frac = (source - low).view(-1, 1, 1)
        return grid[low] * (1 - frac) + grid[high] * frac

    def manual(tokens, table):
        grid = stretch(table[1:].view(4, 4, -1), 7)
        grid = stretch(grid.transpose(0, 1), 6).transpose(0, 1)
        return tokens + torch.cat((table[:1], grid.flatten(0, 1)))

    args = (torch.randn(2, 43, 10), torch.randn(17, 10))
    return (manual, args), (library, args)


def pooling_token_mixer():
    """A pooling token mixer written as a depthwise convolution, against nn.AvgPool2d."""
    torch.manual_seed(120)

    class PoolBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.GroupNorm(1, 8)
            self.pool = nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False)
            self.scale = nn.Parameter(torch.full((8, 1, 1), 0.6))

        def forward(self, x):
            h = self.norm(x)
            return x + self.scale * (self.pool(h) - h)

    class ConvBlock(PoolBlock):
        def forward(self, x):
            h = self.norm(x)
            box = h.new_ones(8, 1, 3, 3)
            sums = F.conv2d(h, box, padding=1, groups=8)
            means = sums / box[0].numel()  # here
            return x + self.scale * (means - h)

    reference = _trained(nn.Sequential(PoolBlock(), nn.Conv2d(8, 8, 1), PoolBlock()))
    rewrite = nn.Sequential(ConvBlock(), nn.Conv2d(8, 8, 1), ConvBlock()).eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 8, 9, 9)
    return (rewrite, (x,)), (reference, (x,))


def patch_embedding_as_linear():
    """A patch embedding done by reshaping and a linear layer, against a strided convolution."""
    torch.manual_seed(121)
    conv = _trained(nn.Conv2d(3, 20, 4, stride=4))
    norm = _trained(nn.LayerNorm(20))

    def convolved(image, positions):
        return norm(conv(image).flatten(2).transpose(1, 2) + positions)

    def reshaped(image, positions):
        b, c, h, w = image.shape
        patches = image.view(b, c, h // 4, 4, w // 4, 4)
        patches = patches.permute(0, 2, 4, 3, 5, 1)  # here
        patches = patches.reshape(b, -1, c * 16)
        tokens = F.linear(patches, conv.weight.flatten(1), conv.bias)
        return norm(tokens + positions)

    args = (torch.randn(2, 3, 12, 16), 0.3 * torch.randn(12, 20))
    return (reshaped, args), (convolved, args)


def channels_last_group_norm():
    """A residual block with a hand-written channels-last group norm, against nn.GroupNorm."""
    torch.manual_seed(122)

    class ChannelsLastNorm(nn.GroupNorm):
        def forward(self, x):
            h = x.movedim(1, -1)
            grouped = h.reshape(h.shape[0], -1, self.num_groups, self.num_channels // self.num_groups)
            var, mean = torch.var_mean(grouped, dim=(1, 3), keepdim=True)  # here
            normed = (grouped - mean) * torch.rsqrt(var + self.eps)
            return (normed.reshape(h.shape) * self.weight + self.bias).movedim(-1, 1)

    class ResBlock(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.norm1, self.conv1 = norm(4, 12), nn.Conv2d(12, 16, 3, padding=1)
            self.norm2, self.conv2 = norm(4, 16), nn.Conv2d(16, 12, 3, padding=1)

        def forward(self, x):
            h = self.conv1(F.silu(self.norm1(x)))
            return x + self.conv2(F.silu(self.norm2(h)))

    reference = _trained(ResBlock(nn.GroupNorm))
    rewrite = ResBlock(ChannelsLastNorm).eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 12, 4, 4)
    return (rewrite, (x,)), (reference, (x,))


def fused_projection_with_head_norms():
    """Attention with one fused projection and per-head norms, against three separate projections."""
    torch.manual_seed(123)

    def separate(x, p):
        q = F.rms_norm(_split_heads(F.linear(x, p["q"]), 4), (8,), p["q_gain"], 1e-6)
        k = F.rms_norm(_split_heads(F.linear(x, p["k"]), 2), (8,), p["k_gain"], 1e-6)
        v = _split_heads(F.linear(x, p["v"]), 2)
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        probs = torch.softmax(q @ k.mT / math.sqrt(8), dim=-1)
        return F.linear(_join_heads(probs @ v), p["o"])

    def fused(x, p):
        packed = F.linear(x, torch.cat((p["q"], p["k"], p["v"])))
        qk, v = packed.split((48, 16), dim=-1)
        qk = qk * torch.rsqrt(qk.square().mean(-1, keepdim=True) + 1e-6)  # here
        q, k = qk.reshape(*x.shape[:2], 6, 8).transpose(1, 2).split((4, 2), dim=1)
        q, k = q * p["q_gain"], k * p["k_gain"]
        out = F.scaled_dot_product_attention(q, k, _split_heads(v, 2), enable_gqa=True)
        return F.linear(_join_heads(out), p["o"])

    params = {"q": _weight(32, 24), "k": _weight(16, 24), "v": _weight(16, 24), "o": _weight(24, 32)}
    params |= {"q_gain": 1 + 0.2 * torch.randn(8), "k_gain": 1 + 0.2 * torch.randn(8)}
    args = (torch.randn(2, 7, 24), params)
    return (fused, args), (separate, args)


def blockwise_sliding_window():
    """Sliding-window attention that visits only the keys a query block needs, against a dense mask."""
    torch.manual_seed(124)
    span, block = 5, 4

    def dense(q, k, v):
        index = torch.arange(q.shape[2])
        distance = index[:, None] - index
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.shape[-1])
        scores = scores.masked_fill((distance < 0) | (distance > span), -math.inf)
        return torch.matmul(scores.softmax(-1), v)

    def blockwise(q, k, v):
        out = torch.empty_like(q)
        for start in range(0, q.shape[2], block):
            stop = start + block
            first = max(0, start - span)
            rows = torch.arange(start, stop).unsqueeze(1)
            cols = torch.arange(first, stop).unsqueeze(0)
            allowed = (cols <= rows) & (cols > rows - span)  # here
            keys, values = k[:, :, first:stop], v[:, :, first:stop]
            out[:, :, start:stop] = F.scaled_dot_product_attention(q[:, :, start:stop], keys, values, allowed)
        return out

    args = tuple(torch.randn(2, 2, 16, 8) for _ in range(3))
    return (blockwise, args), (dense, args)


def sorted_expert_dispatch():
    """A mixture of experts that sorts tokens by expert, against running every expert on every token."""
    torch.manual_seed(125)

    class DenseMixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(16, 4, bias=False)
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(16, 24), nn.SiLU(), nn.Linear(24, 16)) for _ in range(4)
            )

        def forward(self, x):
            logits = self.router(x)
            top, chosen = logits.softmax(-1).topk(2, dim=-1)
            gates = torch.zeros_like(logits).scatter(1, chosen, top / top.sum(-1, keepdim=True))
            return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(self.experts)), logits

    class SortedMixture(DenseMixture):
        def forward(self, x):
            logits = self.router(x)
            top, chosen = logits.topk(2, dim=-1)
            gates = top.softmax(-1)
            order = chosen.flatten().argsort(stable=True)
            owners = order // 2
            groups = x[owners].split(torch.bincount(chosen.flatten(), minlength=4).tolist())
            results = torch.cat([expert(g) for expert, g in zip(self.experts, groups, strict=True)])
            results = results * gates.flatten()[order, None]
            out = torch.zeros_like(x)
            out[owners] += results  # here
            return out, logits

    reference = _trained(DenseMixture())
    rewrite = SortedMixture().eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(14, 16)
    return (rewrite, (x,)), (reference, (x,))


def capped_attention_scores():
    """Soft-capped attention with the constants folded into a batched product, against the eager form."""
    torch.manual_seed(126)
    cap = 5.0

    def eager(q, k, v, lengths):
        scores = torch.einsum("bhsd,bhtd->bhst", q, k) * q.shape[-1] ** -0.5
        scores = torch.tanh(scores / cap) * cap
        padding = torch.arange(k.shape[2]) >= lengths[:, None]
        scores = scores.masked_fill(padding[:, None, None], torch.finfo(scores.dtype).min)
        return scores.softmax(-1) @ v

    def folded(q, k, v, lengths):
        b, h, s, d = q.shape
        keep = torch.arange(s) < lengths.view(b, 1, 1, 1)
        bias = q.new_zeros(b, 1, 1, s).masked_fill(~keep, -1e9)
        raw = torch.bmm(q.flatten(0, 1) / (cap * math.sqrt(d)), k.flatten(0, 1).mT).view(b, h, s, s)
        scores = cap * torch.tanh(raw + bias)  # here
        return torch.matmul(F.softmax(scores, dim=-1), v)

    args = (*(torch.randn(3, 2, 10, 8) for _ in range(3)), torch.tensor([10, 6, 3]))
    return (folded, args), (eager, args)


def rotary_with_real_tables():
    """Rotary attention scores from cosine and sine tables, against complex multiplication."""
    torch.manual_seed(127)

    def with_complex(q, k, positions):
        inv_freq = 1.0 / 500.0 ** (torch.arange(0, 16, 2, dtype=q.dtype) / 16)
        angles = torch.outer(positions.to(q.dtype), inv_freq)
        turn = torch.polar(torch.ones_like(angles), angles)

        def rotate(x):
            return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * turn).flatten(-2)

        return torch.softmax(rotate(q) @ rotate(k).mT / 4, dim=-1)

    def with_tables(q, k, positions):
        inv_freq = 1.0 / 500.0 ** (torch.arange(0, 16, 2, dtype=q.dtype) / 16)
        steps = positions.to(torch.bfloat16)  # here
        angles = steps[:, None] * inv_freq[None, :]
        cos, sin = angles.cos(), angles.sin()

        def rotate(x):
            even, odd = x[..., 0::2], x[..., 1::2]
            return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)

        return torch.softmax(rotate(q) @ rotate(k).mT / 4, dim=-1)

    args = (torch.randn(2, 2, 12, 16), torch.randn(2, 2, 12, 16), torch.arange(250, 262))
    return (with_tables, args), (with_complex, args)


def selective_scan_stepwise():
    """A selective state-space scan discretised one step at a time, against discretising up front."""
    torch.manual_seed(128)

    def up_front(u, dt, a_log, b, c, skip):
        delta = F.softplus(dt)
        decay = torch.exp(torch.einsum("btd,dn->btdn", delta, -a_log.exp()))
        drive = torch.einsum("btd,btn->btdn", delta * u, b)
        states = [drive[:, 0]]
        for t in range(1, u.shape[1]):
            states.append(decay[:, t] * states[-1] + drive[:, t])
        return torch.einsum("btdn,btn->btd", torch.stack(states, 1), c) + u * skip

    def stepwise(u, dt, a_log, b, c, skip):
        a = -torch.exp(a_log)
        cache = u.new_zeros(u.shape[0], *a.shape)
        outputs = []
        for t in range(u.shape[1]):
            delta = F.softplus(dt[:, t]).unsqueeze(-1)
            state = cache * torch.exp(delta * a) + delta * u[:, t, :, None] * b[:, t, None]
            outputs.append((state * c[:, t, None]).sum(-1) + skip * u[:, t])
            cache.copy_(state.half())  # here
        return torch.stack(outputs, dim=1)

    u, dt = torch.randn(2, 8, 6), torch.randn(2, 8, 6) - 1
    args = (u, dt, torch.randn(6, 4) - 1, torch.randn(2, 8, 4), torch.randn(2, 8, 4), torch.randn(6))
    return (stepwise, args), (up_front, args)


def preactivation_blocks_in_place():
    """Dilated pre-activation residual units using in-place operations, against out-of-place ones."""
    torch.manual_seed(129)

    class Vocoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv1d(4, 10, 5, padding=2)
            self.wide = nn.ModuleList(nn.Conv1d(10, 10, 3, dilation=d, padding=d) for d in (1, 3))
            self.point = nn.ModuleList(nn.Conv1d(10, 10, 1) for _ in range(2))
            self.out = nn.Conv1d(10, 1, 3, padding=1)

        def forward(self, mel):
            x = self.stem(mel)
            for wide, point in zip(self.wide, self.point, strict=True):
                x = x + point(F.leaky_relu(wide(F.leaky_relu(x, 0.1)), 0.1))
            return torch.tanh(0.25 * self.out(x))

    class LeanVocoder(Vocoder):
        @torch.no_grad()
        def forward(self, mel):
            x = self.stem(mel)
            for wide, point in zip(self.wide, self.point, strict=True):
                h = F.leaky_relu(x, 0.1, inplace=True)  # here
                h = F.leaky_relu(wide(h), 0.1, inplace=True)
                x = point(h).add_(x)
            return self.out(x).mul_(0.25).tanh_()

    reference = _trained(Vocoder())
    rewrite = LeanVocoder().eval()
    rewrite.load_state_dict(reference.state_dict())
    mel = torch.randn(2, 4, 24)
    return (rewrite, (mel,)), (reference, (mel,))


def pooled_feature_embeddings():
    """Mean-pooled sparse features by lookup and index_add, against F.embedding_bag."""
    torch.manual_seed(130)
    tower = _trained(nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3)))

    def library(ids, offsets, table):
        return tower(F.embedding_bag(ids, table, offsets, mode="mean", include_last_offset=True))

    def scattered(ids, offsets, table):
        sizes = offsets.diff()
        bags = torch.searchsorted(offsets[1:], torch.arange(len(ids)))  # here
        sums = table.new_zeros(len(sizes), table.shape[1]).index_add(0, bags, table[ids])
        return tower(sums / sizes.clamp_min(1)[:, None])

    args = (torch.randint(0, 40, (18,)), torch.tensor([0, 4, 6, 11, 14, 18]), torch.randn(40, 12))
    return (scattered, args), (library, args)


def upsampler_by_zero_stuffing():
    """A transposed convolution written as zero insertion and a convolution, against nn.ConvTranspose1d."""
    torch.manual_seed(131)
    decoder = _trained(
        nn.Sequential(nn.ConvTranspose1d(8, 6, 4, 2, 1), nn.ELU(), nn.ConvTranspose1d(6, 2, 5, 3, 1))
    )

    def upsample(x, layer):
        (size,), (stride,), (padding,) = layer.kernel_size, layer.stride, layer.padding
        stuffed = x.new_zeros(*x.shape[:2], (x.shape[2] - 1) * stride + 1)
        stuffed[..., ::stride] = x
        kernel = layer.weight.transpose(0, 1)  # here
        return F.conv1d(stuffed, kernel, layer.bias, padding=size - 1 - padding)

    def manual(x):
        return upsample(F.elu(upsample(x, decoder[0])), decoder[2])

    x = torch.randn(2, 8, 9)
    return (manual, (x,)), (decoder, (x,))


def batched_logit_processing():
    """A repetition penalty and nucleus filter over a whole batch, against a row-by-row version."""
    torch.manual_seed(132)
    penalty, temperature, top_p = 1.3, 0.8, 0.85

    def by_row(logits, history):
        rows = []
        for row, seen in zip(logits, history, strict=True):
            old = row[seen]
            row = row.index_put((seen,), torch.where(old < 0, old * penalty, old / penalty)) / temperature
            ascending, order = row.sort()
            tail = ascending.softmax(0).cumsum(0) <= 1 - top_p
            rows.append(row.masked_fill(tail.scatter(0, order, tail), -math.inf).softmax(0))
        return torch.stack(rows)

    def batched(logits, history):
        seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, history, True)
        penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
        probs = torch.softmax(torch.where(seen, penalised, logits) / temperature, dim=-1)
        ranked, order = probs.sort(dim=-1, descending=True)
        keep = ranked.cumsum(-1) < top_p  # here
        kept = torch.zeros_like(probs).scatter(1, order, ranked * keep)
        return kept / kept.sum(-1, keepdim=True)

    args = (torch.randn(3, 32), torch.stack([torch.randperm(32)[:6] for _ in range(3)]))
    return (batched, args), (by_row, args)


def chunkwise_retention():
    """Retention computed chunk by chunk with a carried state, against its parallel form."""
    torch.manual_seed(133)
    size = 4

    def parallel(q, k, v, gamma):
        index = torch.arange(q.shape[2])
        distance = index[:, None] - index
        decay = (gamma[:, None, None] ** distance.clamp_min(0)).tril()
        return (q @ k.mT * decay) @ v

    def chunkwise(q, k, v, gamma):
        log_gamma = gamma.log().view(-1, 1, 1)
        index = torch.arange(size).view(-1, 1)
        inner = torch.exp(log_gamma * (index - index.T)).tril()
        query_decay = torch.exp(log_gamma * (index + 1))
        key_decay = torch.exp(log_gamma * (size - 1 - index))
        state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
        outputs = []
        for qc, kc, vc in zip(q.split(size, 2), k.split(size, 2), v.split(size, 2), strict=True):
            outputs.append((qc @ kc.mT * inner) @ vc + (qc * query_decay) @ state)
            state = state * log_gamma.exp() + (kc * key_decay).mT @ vc  # here
        return torch.cat(outputs, dim=2)

    args = (*(0.6 * torch.randn(2, 3, 16, 6) for _ in range(3)), torch.tensor([0.8, 0.9, 0.97]))
    return (chunkwise, args), (parallel, args)


def sharded_batch_norm_training():
    """Training-mode batch norm from merged per-shard statistics, against F.batch_norm on the full batch."""
    torch.manual_seed(134)

    def whole(x, weight, bias, running_mean, running_var):
        running_mean, running_var = running_mean.clone(), running_var.clone()
        out = F.batch_norm(x, running_mean, running_var, weight, bias, training=True, momentum=0.1)
        return out, running_mean, running_var

    def sharded(x, weight, bias, running_mean, running_var):
        count, mean, squares = 0, torch.zeros_like(weight), torch.zeros_like(weight)
        for shard in x.split(3):
            n = shard.shape[0] * shard.shape[2]
            shard_var, shard_mean = torch.var_mean(shard, dim=(0, 2), correction=0)
            gap = shard_mean - mean
            mean = mean + gap * n / (count + n)
            squares = squares + shard_var * n  # here
            count += n
        gain = weight / torch.sqrt(squares / count + 1e-5)
        out = (x - mean[:, None]) * gain[:, None] + bias[:, None]
        return out, running_mean.lerp(mean, 0.1), running_var.lerp(squares / (count - 1), 0.1)

    x = torch.randn(8, 6, 5) + 0.7 * torch.randn(8, 6, 1)
    args = (x, 1 + 0.3 * torch.randn(6), torch.randn(6), torch.randn(6), 0.5 + torch.rand(6))
    return (sharded, args), (whole, args)


def streaming_causal_convolutions():
    """Gated causal convolutions fed in chunks with carried context, against one offline pass."""
    torch.manual_seed(135)
    convs = _trained(nn.ModuleList(nn.Conv1d(6, 12, 3, dilation=d) for d in (1, 2)))

    def offline(x):
        for conv in convs:
            x = x + F.glu(conv(F.pad(x, (2 * conv.dilation[0], 0))), dim=1)
        return x

    def streaming(x):
        contexts = [x.new_zeros(x.shape[0], 6, 2 * conv.dilation[0]) for conv in convs]
        pieces = []
        for chunk in x.split(8, dim=-1):
            for i, conv in enumerate(convs):
                keep = contexts[i].shape[-1]
                extended = torch.cat((contexts[i], chunk), dim=-1)
                value, gate = conv(extended).chunk(2, dim=1)
                chunk = chunk + value * gate.sigmoid()
                contexts[i] = chunk[..., -keep:]  # here
            pieces.append(chunk)
        return torch.cat(pieces, dim=-1)

    x = torch.randn(2, 6, 24)
    return (streaming, (x,)), (offline, (x,))


def packed_four_bit_linear():
    """A four-bit linear layer that scales after each group's product, against dequantising first."""
    torch.manual_seed(136)

    def dequantised(x, packed, zeros, scales):
        codes = torch.stack((packed % 16, packed // 16), dim=-1).flatten(1).to(x.dtype)
        weight = (codes - zeros.repeat_interleave(8, dim=1)) * scales.repeat_interleave(8, dim=1)
        return F.linear(x, weight)

    def grouped(x, packed, zeros, scales):
        low, high = packed & 0xF, packed >> 4
        codes = torch.cat((low, high), dim=-1)  # here
        codes = codes.view(packed.shape[0], -1, 8).to(x.dtype)
        groups = x.unflatten(-1, (-1, 8))
        partial = torch.einsum("bgi,ogi->bog", groups, codes)
        offset = groups.sum(-1)[:, None] * zeros
        return ((partial - offset) * scales).sum(-1)

    packed = torch.randint(0, 256, (12, 16), dtype=torch.uint8)
    args = (torch.randn(5, 32), packed, torch.randint(6, 10, (12, 4)), 0.02 + 0.05 * torch.rand(12, 4))
    return (grouped, args), (dequantised, args)


def detection_matching_cost():
    """A box matching cost from per-axis overlaps of centre-size boxes, against the corner-based form."""
    torch.manual_seed(137)

    def corners(boxes):
        return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2

    def by_corners(logits, boxes, labels, targets):
        (lo1, hi1), (lo2, hi2) = corners(boxes[:, None]), corners(targets[None])
        inter = (torch.minimum(hi1, hi2) - torch.maximum(lo1, lo2)).clamp(min=0).prod(-1)
        union = (hi1 - lo1).prod(-1) + (hi2 - lo2).prod(-1) - inter
        hull = (torch.maximum(hi1, hi2) - torch.minimum(lo1, lo2)).prod(-1)
        giou = inter / union - (hull - union) / hull
        return 5 * torch.cdist(boxes, targets, p=1) - 2 * giou - logits.softmax(-1)[:, labels]

    def by_centres(logits, boxes, labels, targets):
        difference = (boxes[:, None] - targets[None]).abs()
        size1, size2 = boxes[:, None, 2:], targets[None, :, 2:]
        overlap = torch.minimum((size1 + size2) / 2 - difference[..., :2], torch.minimum(size1, size2))
        inter = (overlap[..., 0] * overlap[..., 1]).clamp(min=0)  # here
        union = size1.prod(-1) + size2.prod(-1) - inter
        hull = (size1 + size2 - overlap).prod(-1)
        giou = inter / union + union / hull - 1
        return 5 * difference.sum(-1) - 2 * giou - F.softmax(logits, dim=1).index_select(1, labels)

    def some_boxes(n):
        return torch.cat((0.15 + 0.7 * torch.rand(n, 2), 0.1 + 0.2 * torch.rand(n, 2)), dim=1)

    args = (torch.randn(12, 7), some_boxes(12), torch.randint(0, 7, (6,)), some_boxes(6))
    return (by_centres, args), (by_corners, args)


def distillation_objective():
    """A distillation objective with label smoothing written out by hand, against the library losses."""
    torch.manual_seed(138)
    tau, smoothing = 2.0, 0.1

    def library(student, teacher, labels):
        hard = F.cross_entropy(student, labels, label_smoothing=smoothing)
        soft = F.kl_div((student / tau).log_softmax(1), (teacher / tau).softmax(1), reduction="batchmean")
        return {"hard": hard, "soft": soft, "loss": 0.3 * hard + 0.7 * tau**2 * soft}

    def manual(student, teacher, labels):
        classes = student.shape[1]
        log_probs = student - student.logsumexp(1, keepdim=True)
        one_hot = F.one_hot(labels, classes).to(student.dtype)
        target = one_hot * (1 - smoothing) + (1 - one_hot) * smoothing / (classes - 1)  # here
        hard = -(target * log_probs).sum(1).mean()
        log_teacher = F.log_softmax(teacher / tau, dim=1)
        log_student = F.log_softmax(student / tau, dim=1)
        soft = (log_teacher.exp() * (log_teacher - log_student)).sum(1).mean()
        return {"hard": hard, "soft": soft, "loss": 0.3 * hard + 0.7 * tau**2 * soft}

    labels = torch.randint(0, 6, (10,))
    signal = F.one_hot(labels, 6)
    args = (torch.randn(10, 6) + 2 * signal, torch.randn(10, 6) + 4 * signal, labels)
    return (manual, args), (library, args)


def tensor_parallel_feed_forward():
    """Two feed-forward layers split across simulated ranks, against the unsplit layers."""
    torch.manual_seed(139)

    class FeedForward(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16)
            self.up = nn.Linear(16, 48)
            self.down = nn.Linear(48, 16)

        def forward(self, x):
            return x + self.down(F.gelu(self.up(self.norm(x))))

    class Sharded(nn.Module):
        def __init__(self, layer, ranks):
            super().__init__()
            self.layer, self.ranks = copy.deepcopy(layer), ranks

        def forward(self, x):
            up, down = self.layer.up, self.layer.down
            normed = self.layer.norm(x)
            width = up.out_features // self.ranks
            partials = []
            for rank in range(self.ranks):
                mine = slice(rank * width, (rank + 1) * width)
                hidden = F.gelu(F.linear(normed, up.weight[mine], up.bias[mine]))
                partials.append(F.linear(hidden, down.weight[:, mine], down.bias))  # here
            return x + torch.stack(partials).sum(0)

    reference = _trained(nn.Sequential(FeedForward(), FeedForward()))
    rewrite = nn.Sequential(*(Sharded(layer, 2) for layer in reference)).eval()
    x = torch.randn(2, 6, 16)
    return (rewrite, (x,)), (reference, (x,))


def relative_bias_encoder():
    """A two-layer encoder with a relative position bias moved to SDPA, against its eager attention."""
    torch.manual_seed(140)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm1, self.norm2 = nn.RMSNorm(24, eps=1e-6), nn.RMSNorm(24, eps=1e-6)
            self.qkv, self.out = nn.Linear(24, 54, bias=False), nn.Linear(18, 24, bias=False)
            self.bias = nn.Embedding(9, 3)
            self.mlp = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 24))

        def attend(self, q, k, v, bias):
            return torch.softmax(q @ k.transpose(-1, -2) + bias, dim=-1) @ v

        def forward(self, x):
            index = torch.arange(x.shape[1])
            bias = self.bias((index - index[:, None]).clamp(-4, 4) + 4).permute(2, 0, 1)
            q, k, v = (_split_heads(part, 3) for part in self.qkv(self.norm1(x)).chunk(3, -1))
            x = x + self.out(_join_heads(self.attend(q, k, v, bias)))
            return x + self.mlp(self.norm2(x))

    class SdpaLayer(Layer):
        def attend(self, q, k, v, bias):
            mask = bias.unsqueeze(0).contiguous()
            return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)  # here

    reference = _trained(nn.Sequential(Layer(), Layer()))
    rewrite = nn.Sequential(SdpaLayer(), SdpaLayer()).eval()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 8, 24)
    return (rewrite, (x,)), (reference, (x,))
