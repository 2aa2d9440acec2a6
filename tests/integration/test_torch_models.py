"""PyTorch programs as the subject of `explain` and of the command line."""

import collections
import copy
import dataclasses
import random

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opdiff.judge.apart import all_identical
from tests.explaining import at, in_torch, normal, places, rows
from tests.graphs import torch_graph
from tests.models import in_torch as models

X, W = in_torch(normal(6, 16), normal(16, 16) / 4)


def alone(make, **options):
    fn, args = make()
    return rows(fn, *args, **options)


def against(fn, baseline, *args, **options):
    return rows(fn, *args, baseline=(baseline, args), **options)


# One model alone.


@pytest.mark.parametrize(
    ("make", "verdict", "marked"),
    [
        (models.one_pass_variance, "formula", models.OnePassNorm),
        (models.overflowing_softmax, "formula", None),
        (models.lost_update, "formula", None),
    ],
)
def test_a_fault_is_named_at_its_line(make, verdict, marked):
    first = alone(make)[0]
    assert (first["verdict"], *places([first])) == (verdict, at(marked or make))
    assert first["subject"] == "torch:cpu:eager" and first["share"] > 0
    assert first["module"] == ("1" if marked else "")


def test_a_kernel_is_held_to_the_catalogue_s_truth():
    found = alone(models.overflowing_sinh)
    is_wrong = torch.sinh(torch.full((64,), 89.25)).isinf().any()
    assert [(one["verdict"], one["true_value"][:6]) for one in found[:1]] == [("kernel", "2.8823")] * int(
        is_wrong
    )


def test_a_nan_in_an_argument_is_named():
    (found,) = rows(lambda batch: batch["x"].exp().sum(), {"x": torch.tensor([1.0, torch.nan])})
    assert found["verdict"] == "input" and "batch.x[1]" in found["detail"]


def with_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.gelu(x @ W).softmax(-1)


def trained(layer, x, optimiser=torch.optim.AdamW, **options):
    optimiser = optimiser(layer.parameters(), **options)

    def step(x):
        optimiser.zero_grad()
        output = layer(x)
        output = output[0] if isinstance(output, tuple) else output
        loss = F.mse_loss(output, torch.tensor(normal(*output.shape, seed=1)))
        loss.backward()
        optimiser.step()
        return loss.item()

    return step, (x,)


def encoder():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = torch.arange(3) > torch.tensor([[2], [1]])
    return torch.no_grad()(lambda x: net(x, src_key_padding_mask=padding)), (X.view(2, 3, 16),)


RIGHT = {
    "attention": models.clean,
    "autocast": lambda: (with_autocast, (X,)),
    "inference": lambda: (torch.inference_mode()(models.clean()[0]), models.clean()[1]),
    "encoder": encoder,
    "large scores": lambda: (
        F.scaled_dot_product_attention,
        (X[None, None] * 6, X.flip(0)[None, None] * 6, X[None, None]),
    ),
    "offset norm": lambda: (lambda x: F.layer_norm(x + 30, (16,)), (X,)),
    "factorisations": lambda: (
        lambda w: (torch.linalg.svd(w), torch.linalg.qr(w), torch.linalg.eigh(w)),
        (W,),
    ),
    "lazy": lambda: (nn.LazyLinear(3), (X,)),
    "lstm step": lambda: trained(nn.LSTM(16, 8), X),
    "attention step": lambda: trained(nn.TransformerEncoderLayer(16, 2, 32, 0.0), X, foreach=True),
    "convolution step": lambda: trained(
        nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Dropout(), nn.MaxPool2d(2)),
        X.view(2, 2, 4, 6),
        fused=True,
    ),
    "reads what it writes": lambda: (lambda x: torch.maximum(y := x + 1, y.mul_(y).sin(), out=y), (X,)),
    "long norms": lambda: (lambda x: (x.norm(), torch._foreach_norm([x])), (torch.rand(1 << 20),)),
    "cond": lambda: (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (X,)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_is_quiet(name):
    torch.manual_seed(0)
    assert alone(RIGHT[name]) == []


def test_what_leaves_pytorch_is_unchecked():
    def through_numpy(x):
        return torch.from_numpy(np.tanh((x * 2).numpy())) + 1  # here

    def written_by_numpy(x):
        y = x * 2
        y.numpy()[0] = 5  # here
        return y + 1

    for fn in (through_numpy, written_by_numpy):
        found = rows(fn, X)
        assert [one["verdict"] for one in found] == ["unchecked"] and places(found) == [at(fn)]
    assert [one["verdict"] for one in rows(lambda x: x / x.std().item(), X)] == ["unchecked"]


def test_a_higher_order_op_that_is_not_followed_is_named():
    def fn(x):
        return torch.while_loop(lambda at, x: at < 3, lambda at, x: (at + 1, x.sin()), (torch.tensor(0), x))

    assert [(one["verdict"], one["op_name"]) for one in rows(fn, X)] == [("unchecked", "while_loop")]


# Derivatives.


def test_a_wrong_rule_is_named_with_its_function():
    (found,) = alone(models.wrong_rule, grad=True)
    assert (found["verdict"], found["op_name"], *places([found])) == (
        "derivative",
        "cube",
        at(models.wrong_rule),
    )
    assert alone(lambda: models.wrong_rule(3), grad=True) == []


def test_the_rule_of_a_custom_op_is_checked():
    @torch.library.custom_op("opdiff_tests::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    def keep(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    sine.register_autograd(lambda ctx, g: -g * ctx.saved_tensors[0].cos(), setup_context=keep)
    assert [(one["verdict"], one["op_name"]) for one in rows(lambda x: sine(x * 2), X, grad=True)] == [
        ("derivative", "opdiff_tests_sine")
    ]


def test_a_detached_value_stays_as_it_is_and_a_nan_gradient_is_named():
    def distance(x):
        return x.square().sum(-1).sqrt()  # here

    assert rows(lambda x: x * x.detach().tanh() + (x.round() - x).detach(), X, grad=True) == []
    assert alone(models.clean, grad=True) == []
    assert places(rows(distance, torch.zeros(2, 3), grad=True)) == [at(distance)]
    assert [one["verdict"] for one in rows(torch.no_grad()(torch.sin), X, grad=True)] == ["unchecked"]


# What the user runs.


def test_the_real_run_has_the_bits_of_a_plain_call():
    query = X.bfloat16().view(1, 2, 3, 16)
    graph = torch_graph(lambda q: F.scaled_dot_product_attention(q, q, q), query)
    plain = F.scaled_dot_product_attention(query, query, query).float().numpy()
    assert any("flash" in node.op.name for node in graph.nodes)
    assert all_identical(graph.run(), graph.program.outputs()) and (graph.run()[0].astype("f") == plain).all()


def test_a_product_is_only_called_cut_if_a_bit_changes():
    x = torch.tensor(normal(64, 64))
    whole = x @ x
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        is_cut, graph = not torch.equal(x @ x, whole), torch_graph(lambda x: x @ x, x)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert (graph.nodes[-1].op.cut_on("cpu") is not None) == is_cut


@pytest.mark.parametrize("options", [{}, {"grad": True}, {"baseline": True}])
def test_the_model_is_left_as_it_was_found(options):
    net = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    optimiser, seen, x = torch.optim.Adam(net.parameters()), [], X.clone()
    net[0].bias.grad = gradient = torch.ones(4)

    def step(x):
        seen.append(random.random() + np.random.rand())
        net.train()
        optimiser.zero_grad()
        (loss := net(x.mul_(2)).square().mean()).backward()
        optimiser.step()
        net[0].weight.data = net[0].weight.data * 2
        return loss.detach()

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    weights, before = copy.deepcopy(net.state_dict()), states()
    rows(step, x, **{**options, **({"baseline": (step, (x,))} if "baseline" in options else {})})
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert net[0].bias.grad is gradient and net[0].weight.grad is None and (gradient == 1).all()
    assert not (net.training or net[2].training or optimiser.state or seen or x.requires_grad)
    assert torch.equal(x, X) and states() == before


# Two programs.


def test_each_pairing_of_the_frameworks_is_seen_and_worded_for_the_subject():
    def in_jax(x):
        return jnp.tanh(jnp.asarray(x)) + 1

    def port(x):
        return torch.sigmoid(x) + 1  # here

    (found,) = rows(port, X, baseline=(in_jax, (X.numpy(),)))
    assert (found["subject"], found["baseline"]) == ("torch:cpu:eager", "jax:cpu:jit")
    assert (found["remedy"], *places([found])) == ("torch.tanh agrees", at(port))
    assert rows(lambda: port(X), baseline=(lambda: in_jax(X.numpy()), ()))[0]["remedy"] == "torch.tanh agrees"


@pytest.mark.parametrize(
    ("ours", "theirs", "remedy"),
    [
        (lambda x: F.layer_norm(x, (16,), eps=1e-6), lambda x: F.layer_norm(x, (16,)), "eps=1e-05 agrees"),
        (lambda x: x.var(-1), lambda x: x.var(-1, correction=0), "correction=0 agrees"),
        (F.gelu, lambda x: F.gelu(x, approximate="tanh"), "F.gelu(approximate='tanh') agrees"),
        (lambda x: x.softmax(0), lambda x: x.softmax(1), "F.softmax(dim=-1) agrees"),
        (
            lambda x: F.scaled_dot_product_attention(x, x.cos(), x.sin(), scale=1 / 16),
            lambda x: (x @ x.cos().T / 4).softmax(-1) @ x.sin(),
            "0.25 in its place agrees",
        ),
        (lambda x: x / 4, lambda x: x / 8, "8 in its place agrees"),
    ],
)
def test_a_remedy_names_pytorch_s_argument(ours, theirs, remedy):
    found = against(lambda x: ours(x @ W).sin() * 2, lambda x: theirs(x @ W).sin() * 2, X)
    assert [one["remedy"] for one in found] == [remedy]


def test_structured_outputs_need_no_wrapper():
    @dataclasses.dataclass
    class Result:
        mean: torch.Tensor
        top: torch.Tensor

    named = collections.namedtuple("named", "mean top")
    assert against(lambda x: Result(x.mean(0), x.amax(0)), lambda x: named(x.mean(0), x.amax(0)), X) == []
    assert against(lambda x: Result(x.amax(0), x.mean(0)), lambda x: named(x.mean(0), x.amax(0)), X)


def test_what_a_step_leaves_in_the_weights_is_compared():
    def step(**options):
        torch.manual_seed(0)
        return trained(nn.Linear(16, 4), X, torch.optim.SGD, lr=0.1, **options)

    assert rows(step(foreach=True)[0], X, baseline=step()) == []
    assert [one["verdict"] for one in rows(step(weight_decay=0.1)[0], X, baseline=step())][:1] == ["port"]
    assert against(lambda x: x.relu_() @ W, lambda x: x.relu() @ W, X.clone()) == []


def test_bits_are_only_named_on_request():
    def by_halves(x):
        y = x.sin()
        return y[:, :8] @ W[:8] + y[:, 8:] @ W[8:]  # here

    assert against(by_halves, lambda x: x.sin() @ W, X) == against(by_halves, by_halves, X, bits=True) == []
    (found,) = against(by_halves, lambda x: x.sin() @ W, X, bits=True)
    assert (found["verdict"], found["share"], *places([found])) == ("bits", 1, at(by_halves))


# The command line.

MODELS = "model=tests.models.in_torch"


@pytest.mark.parametrize(
    "arguments",
    [
        [f"{MODELS}:one_pass_variance"],
        [f"{MODELS}:overflowing_softmax"],
        [f"{MODELS}:lost_update"],
        [f"{MODELS}:wrong_rule", "transforms=grad"],
    ],
)
def test_a_finding_has_a_script_that_shows_it(opdiff, arguments):
    first = opdiff("mode=accuracy", "investigate=60", *arguments).findings[0]
    assert (first["subject"], first["reproduces"]) == ("torch:cpu:eager", "True")


def test_a_model_is_recorded_and_replayed_with_its_source_and_without(opdiff):
    assert opdiff("mode=record", f"{MODELS}:clean").code == 0
    for source in (f"{MODELS}:clean", "trust_programs=true"):
        run = opdiff("mode=replay", source, "fail_on=bits")
        assert run.code == 0, run.out + run.err
        assert {(one["subject"], one["baseline"], one["status"]) for one in run.rows} == {
            ("torch:cpu:eager", "torch:cpu:eager", "exact")
        }
    opdiff("mode=replay").refused("trust_programs")
    changed = opdiff("mode=replay", f"{MODELS}:wider_epsilon")
    assert f"PyTorch {torch.__version__}" in changed.out and "computes something else" in changed.out


def test_two_programs_need_no_word_of_their_frameworks(opdiff):
    (found,) = opdiff(f"{MODELS}:wider_epsilon", f"baseline.{MODELS}:clean").findings
    assert (found["subject"], found["module"], found["remedy"]) == (
        "torch:cpu:eager",
        "norm",
        "eps=1e-05 agrees",
    )
    corrected = "model=opdiff.examples.port:corrected"
    assert {one["baseline"] for one in opdiff(corrected, f"baseline.{corrected}").rows} == {"jax:cpu:jit"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card is there")
def test_a_model_that_wants_a_card_is_told_the_key(opdiff):
    opdiff("mode=accuracy", f"{MODELS}:on_a_card").refused(" backend=gpu")
    opdiff(f"{MODELS}:clean", f"baseline.{MODELS}:on_a_card").refused("baseline.backend=gpu")


def test_a_missing_step_right_after_an_argument_does_not_blame_the_argument():
    (found,) = against(lambda x, w: (x @ w).sin(), lambda x, w: (x * 0.25 @ w).sin(), X, W)
    assert "holds" not in found["detail"] and "0.25" in found["detail"] + found["remedy"]


def test_a_norm_that_is_further_off_than_a_sum_may_be_is_named_without_all_its_operands():
    many = [torch.rand(1 << 24, generator=torch.Generator().manual_seed(0)), *X, *W]
    is_off = abs(many[0].norm() / many[0].double().norm() - 1) > 2**12 * 2**-24
    found = rows(torch._foreach_norm, many)
    assert [(one["verdict"], "; 15 more" in one["summary"]) for one in found] == [("kernel", True)] * is_off


def test_a_bias_s_gradient_may_be_as_far_off_as_a_plain_sum_whose_terms_cancel():
    def gradient(x, weight, bias):
        pooled = torch.nn.functional.layer_norm(x, (16,), weight, bias).mean(1)
        return torch.autograd.grad(pooled, bias, torch.stack([weight, -0.999 * weight]).detach())

    x, weight, bias = in_torch(normal(2, 256, 16), normal(16), normal(16, seed=1))
    assert "kernel" not in {one["verdict"] for one in rows(gradient, x, weight, bias.requires_grad_())}
