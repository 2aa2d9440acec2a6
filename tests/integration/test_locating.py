"""Each way to name the line of a mistake that no value of the original's replaces."""

import re
import subprocess
import sys

import torch
import torch.nn.functional as F

from opdiff import explain
from opdiff.graph import Trace
from tests.explaining import at, in_torch, normal, places, rows
from tests.graphs import LIMITS, torch_graph
from tests.runs import ROOT

X, W = in_torch(normal(12, 8), normal(8, 8) / 3)


def only_finding(port, original, *args):
    (found,) = rows(port, *args, baseline=(original, args))
    assert places([found]) == [at(port)]
    return found


def test_a_norm_is_fitted_to_the_outputs():
    def port(x, w):
        norms = torch.stack([one.norm() for one in x.chunk(3)])
        total = norms.sum()  # here
        return (x / (total + 1e-6)) @ w

    def original(x, w):
        return x @ w / (x.square().sum().sqrt() + 1e-6)

    found = only_finding(port, original, X, W)
    assert b"put in" not in explain(port, X, W, baseline=(original, (X, W))).schema.metadata[b"notes"]
    assert f"need {X.double().norm():.6g}" in found["summary"] and found["share"] == 1


def test_a_factor_is_fitted_where_it_is_used_if_its_other_uses_are_right():
    def port(x, decay):
        state, outputs = torch.zeros(8), []
        for chunk in x.split(4):
            fresh = ((chunk[0] * decay + chunk[1]) * decay + chunk[2]) * decay + chunk[3]
            outputs.append(state := state * decay + fresh)  # here
        return torch.stack(outputs)

    def original(x, decay):
        steps = torch.arange(12)
        return ((decay ** (steps[:, None] - steps)).tril() @ x)[3::4]

    assert "need 0.316406" in only_finding(port, original, X, torch.tensor(0.75))["summary"]


def test_a_value_that_is_partly_right_is_likelier_than_one_that_is_just_another_way():
    def port(x, done):
        halves = x / 2 + x.roll(1, 1) / 3
        total, totals = torch.zeros(8), []
        for row in halves:
            totals.append(total := row + 0.9 * total)  # here
        return torch.stack(totals).tanh() * done.sum()

    def original(x, done):
        total, totals = torch.zeros(8), []
        for row, ends in zip(x, done, strict=True):
            totals.append(total := row / 2 + (row.roll(1) / 3 + torch.where(ends > 0, 0, 0.9 * total)))
        return torch.stack(totals).tanh() * done.sum()

    found = only_finding(port, original, X, (torch.arange(96).view(12, 8) % 7 == 3).float())
    assert not found["remedy"]


def test_a_guess_says_that_it_is_one():
    def port(x, w):
        outputs = []
        for end in (4, 8, 12):
            mask = torch.ones(4, end, dtype=torch.bool).tril()  # here
            outputs.append(F.scaled_dot_product_attention(x[end - 4 : end] @ w, x[:end], x[:end], mask))
        return torch.cat(outputs)

    found = only_finding(port, lambda x, w: F.scaled_dot_product_attention(x @ w, x, x, is_causal=True), X, W)
    assert "only the likeliest" in found["summary"] and not found["remedy"]


def test_a_mask_of_ones_that_is_added_is_named_where_it_is_made():
    def port(x, keep):
        mask = keep[None, :]  # here
        return F.scaled_dot_product_attention(x, x, x, mask)

    def original(x, keep):
        return (x @ x.T / 8**0.5).masked_fill(keep == 0, -1e9).softmax(-1) @ x

    assert "-inf" in only_finding(port, original, X, (torch.arange(12) < 9).float())["remedy"]


def test_a_permutation_in_the_place_of_its_inverse():
    def port(x, w):
        order = x[:, 0].argsort()
        mixed = (x[order] @ w).cumsum(0)
        return mixed[order].tanh()  # here

    def original(x, w):
        return ((x[:, None, 0] >= x[:, 0]).float() @ x @ w).tanh()

    assert "argsort" in only_finding(port, original, X, W)["remedy"]


def test_a_momentum_that_is_an_alias_of_the_gradient():
    def port(x):
        gradient = x[0].clone()
        momentum = gradient.detach()  # here
        gradient.copy_(x[1].sin())
        return momentum.mul_(0.9).add_(gradient).tanh()

    assert "no copy" in only_finding(port, lambda x: (0.9 * x[0] + x[1].sin()).tanh(), X)["summary"]


def test_a_number_comes_with_the_line_where_python_works_it_out():
    def port(x, w):
        scale = 8 ** (3 / 4)  # worked out
        return (x @ w / scale).softmax(-1)  # here

    found = only_finding(port, lambda x, w: (x @ w / 8**0.5).softmax(-1), X, W)
    assert re.search(rf"worked out at \S*{at(port, 'worked out')}", found["summary"])


FFT = """
def port(x):
    return torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.sin())).tanh()

def original(x):
    return F.conv1d(F.pad(x, (15, 0)), x.sin()[0].flip(-1)[:, None], groups=3).tanh()

args = (torch.randn(1, 3, 16),)
"""


def test_no_trial_gives_an_fft_an_axis_that_crashes_it():
    script = f"import opdiff, torch, torch.nn.functional as F\ntorch.manual_seed(0)\n{FFT}"
    script += "assert opdiff.explain(port, *args, baseline=(original, args))"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=200).returncode == 0


def test_no_trial_gives_a_kernel_indices_that_it_would_follow_out_of_its_memory():
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(F.max_pool2d(x, 2).sum(), x)

    trace = Trace.of(torch_graph(gradient, X[None]), LIMITS)
    (at,) = (at for at, node in enumerate(trace.nodes) if node.op.name.endswith("indices_backward"))
    *others, indices = trace.operands(at)
    assert trace.nodes[at].wide(*others, 95 - indices).sum() == 24
    assert not trace.nodes[at].wide(*others, indices + 2**40).any()


def test_a_wrong_pool_is_named_although_the_original_has_all_its_numbers():
    def port(x, w):
        pooled = (x @ w).tanh().view(4, 3, 8).amax(1)  # here
        return (pooled @ w).sin()

    def original(x, w):
        return ((x @ w).tanh().view(4, 3, 8).mean(1) @ w).sin()

    assert "likeliest" not in only_finding(port, original, X, W)["summary"]


def test_a_one_that_is_added_to_weights_is_not_called_a_position():
    def port(x, w):
        scaled = x.tanh() * (1 + w[0])  # here
        return scaled @ w

    def original(x, w):
        return (x.tanh() * w[0]) @ w

    assert "position" not in only_finding(port, original, X, W)["summary"]
