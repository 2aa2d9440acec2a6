"""A PyTorch program in bfloat16 against itself in float32: rounding is quiet, and hides no mistake."""

import pytest
import torch

from opdiff import explain
from tests.explaining import at, in_torch, normal, places, rows

X, W, GATE = in_torch(normal(256, 16), normal(4, 16, 16) / 4, normal(16, 4))


def narrow_against_wide(port, original, *args):
    return rows(port, *(one.bfloat16() for one in args), baseline=(original, args))


def test_an_output_that_is_widened_at_the_end_may_have_the_error_of_its_products():
    def loss(x, w):
        return (x @ w[0] @ w[1]).float().log_softmax(-1)

    assert narrow_against_wide(loss, loss, X, W) == []


def test_a_narrow_weight_in_a_program_that_multiplies_in_float32_is_still_named():
    def port(x, w):
        return x @ w.float()

    (found,) = rows(port, X, W[0].bfloat16(), baseline=(torch.matmul, (X, W[0])))
    assert "holds w in bfloat16" in found["summary"]


@pytest.mark.parametrize(("width", "count"), [(32, 0), (33, 1)])
def test_a_number_that_a_tensor_rounds_is_the_one_that_was_written(width, count):
    def scaled(width):
        return lambda x, w: (x * torch.tensor(width**0.5, dtype=x.dtype)).tanh() @ w[0]

    assert len(narrow_against_wide(scaled(width), scaled(32), X, W)) == count


def by_masks(x, w, gate):
    chosen, y = (x @ gate).argmax(-1), torch.zeros_like(x)
    for expert, weight in enumerate(w):
        y[chosen == expert] = x[chosen == expert] @ weight
    return y.mean(0)


def by_counts(x, w, gate):
    chosen = (x @ gate).argmax(-1)
    parts = x[chosen.argsort(stable=True)].split(chosen.bincount().tolist())
    return torch.cat([part @ weight for part, weight in zip(parts, w, strict=True)]).mean(0)


def near_ties():
    """Some tokens lie so near two experts that bfloat16 sends them to the other, as its weights alone do."""
    gate = GATE.clone()
    gate[:, 1] = gate[:, 0] + gate[:, 1] / 64
    x, rounded = X.bfloat16(), gate.bfloat16()
    scores = x @ rounded, x.double() @ rounded.double(), X @ gate
    assert len({tuple(one.argmax(-1).bincount().tolist()) for one in scores}) == 3
    return X, W, gate


@pytest.mark.parametrize("experts", [by_masks, by_counts])
def test_a_token_that_rounding_sends_to_another_expert_is_no_mistake_in_the_mathematics(experts):
    found = narrow_against_wide(experts, experts, *near_ties())
    assert all("the mathematics agree" in one["summary"] for one in found)


def test_a_mistake_after_such_a_token_has_its_line():
    def port(x, w, gate):
        mixed = by_masks(x, w, gate)
        return torch.nn.functional.gelu(mixed, approximate="tanh")  # here

    def original(x, w, gate):
        return torch.nn.functional.gelu(by_masks(x, w, gate))

    assert places(narrow_against_wide(port, original, *near_ties())) == [at(port)]


@pytest.mark.parametrize(("scale", "is_right"), [(1, True), (1.25, False)])
def test_an_adapter_that_was_merged_in_bfloat16_is_held_to_that_rounding(scale, is_right):
    x, w, down, up = (one.bfloat16() for one in (X, W[0], GATE / 4, W[1, :4]))

    def apart(x, w, down, up):
        return (x @ w + x @ down @ up).tanh()

    merged = w + scale * down @ up
    found = rows(lambda x, w: (x @ w).tanh(), x, merged, baseline=(apart, (x, w, down, up)))
    assert (found == []) == is_right


def test_float16_and_bfloat16_weights_of_one_checkpoint_are_paired():
    def layers(x, w):
        return ((x @ w[0]).tanh() @ w[1]).tanh()

    table = explain(layers, X.half(), W.half(), baseline=(layers, (X.bfloat16(), W.bfloat16())))
    assert not table and b"2 of the port's 2 arguments" in table.schema.metadata[b"notes"]
    assert rows(layers, X.half(), (W * 1.02).half(), baseline=(layers, (X.bfloat16(), W.bfloat16())))


def test_the_experts_after_a_mistake_that_reroutes_tokens_are_not_blamed():
    def model(x, first, experts, gate):
        x = (x @ first).tanh()  # here
        for _ in range(2):
            shares, chosen = (x @ gate).softmax(-1).topk(2)
            y = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                tokens, ranks = torch.where(chosen == expert)
                y.index_add_(0, tokens, (x[tokens] @ experts[expert]).tanh() * shares[tokens, ranks, None])
            x = x + y
        return x

    x, first, others = X[:12], in_torch(normal(16, 16))[0], ([one.clone() for one in W], GATE)
    found = rows(model, x, first.T.contiguous(), *others, baseline=(model, (x, first, *others)))
    assert places(found) == [at(model)]


def test_a_one_in_a_tensor_is_not_taken_for_the_original_s_number_that_rounds_to_it():
    def port(x):
        return (x * 0.999).sin() * (torch.tensor(1.0, dtype=x.dtype) + x)

    assert narrow_against_wide(port, lambda x: (x * 0.999).sin() * (torch.ones_like(x) + x), X) == []
