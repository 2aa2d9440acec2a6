"""PyTorch models for the command line. The line that a finding should name ends in `# here`."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x[:, 0].mul_(2)
        return {"hidden": x, "best": x.topk(2).indices, "total": x.sum(-1, keepdim=True) / 3}


def clean():
    torch.manual_seed(0)
    return Block().eval(), (torch.randn(2, 5, 16),)


def wider_epsilon():
    net, args = clean()
    net.norm.eps = 1e-3
    return net, args


class OnePassNorm(nn.Module):
    def forward(self, x):
        variance = (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2  # here
        return (x - x.mean(-1, keepdim=True)) * (variance.abs() + 1e-5).rsqrt()


def one_pass_variance():
    torch.manual_seed(0)
    return nn.Sequential(nn.Identity(), OnePassNorm()), (torch.randn(4, 64) + 1000,)


def overflowing_sinh():
    """PyTorch's vectorised kernel overflows although the result fits."""

    def fn(x):
        return torch.sinh(x)  # here

    return fn, (torch.full((64,), 89.25),)


def overflowing_softmax():
    def fn(x):
        powers = x.exp()  # here
        return powers / powers.sum(-1, keepdim=True)

    return fn, (torch.tensor([[1.0, 100.0, 3.0]]),)


def lost_update():
    torch.manual_seed(0)
    net = nn.Linear(16, 16, bias=False).bfloat16()
    optimiser = torch.optim.SGD(net.parameters(), lr=1e-5)

    def step(x):
        optimiser.zero_grad()
        (loss := net(x).square().mean()).backward()
        optimiser.step()  # here
        return loss.detach()

    return step, (torch.randn(8, 16).bfloat16(),)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x**3

    @staticmethod
    def backward(context, cotangent):
        return cotangent * context.factor * context.saved_tensors[0] ** 2, None


def wrong_rule(factor=2):
    torch.manual_seed(0)
    net = nn.Linear(4, 4)

    def fn(x):
        return Cube.apply(net(x), factor).sum(-1)  # here

    return fn, (torch.randn(3, 4),)


def overflowing_index():
    """The compiler computes these in 32 bits."""

    def offsets(x):
        return x + torch.arange(0, 11, dtype=torch.int64) * int(1e9)  # here

    return offsets, (torch.ones(11, dtype=torch.int64),)


def on_a_card():
    net, (x,) = clean()
    return net.cuda(), (x.cuda(),)


def batch_statistics():
    """The norm was left in training mode."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), (torch.randn(3, 4, 5),)
