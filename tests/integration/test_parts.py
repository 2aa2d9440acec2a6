"""Programs that work on other parts of the data than their originals, hidden mistakes, leaks and bits."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opdiff import explain
from opdiff.errors import Refusal
from opdiff.graph import Trace
from opdiff.graph.alignment.elements import Elements
from tests.explaining import at, in_torch, normal, places, rows
from tests.graphs import LIMITS, torch_graph

X, W = in_torch(normal(3, 6, 16), normal(4, 16, 16) / 4)


def against(fn, baseline, *args, **options):
    return rows(fn, *args, baseline=(baseline, args), **options)


def notes(fn, baseline, *args):
    return explain(fn, *args, baseline=(baseline, args)).schema.metadata[b"notes"].decode()


# Parts of arrays.


def test_a_part_of_a_value_is_found_and_so_is_a_value_that_holds_it():
    trace = Trace.of(torch_graph(torch.sin, X[0]), LIMITS)
    elements, value = Elements(trace, trace.ends), trace.wide_outputs[0]
    assert elements.shared_with(value[2:4, ::2].T) == (True, [])
    assert elements.shared_with(np.concatenate([value + 1, value])) == (False, trace.ends)
    assert elements.shared_with(value * (1 + 1e-8)) == (False, [])
    (overlap,) = elements.overlaps(value[1])
    assert sorted(overlap.theirs) == list(range(16, 32)) and not overlap.is_all_of_it


def projected(x, positions):
    h = F.rms_norm(x + (positions[:, None] / torch.arange(1, 17)).sin(), (16,))
    return h @ W[0], h @ W[1], h @ W[2]


def whole(x):
    q, k, v = (one[:, None] for one in projected(x, torch.arange(x.shape[1])))
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0] @ W[3]


def decoded(x, restart=99):
    keys, values, outputs = [], [], []
    for step in range(x.shape[1]):
        position = torch.arange(step % restart, step % restart + 1)  # here
        q, k, v = projected(x[:, step : step + 1], position)
        keys, values = [*keys, k], [*values, v]
        mixed = F.scaled_dot_product_attention(
            q[:, None], torch.cat(keys, 1)[:, None], torch.cat(values, 1)[:, None]
        )
        outputs.append(x[:, step : step + 1] + mixed[:, 0] @ W[3])
    return torch.cat(outputs, 1)


def test_a_cache_is_quiet_or_named_with_the_token_from_which_it_differs():
    assert against(decoded, whole, X) == []
    (found,) = against(lambda x: decoded(x, restart=4), whole, X)
    assert places([found]) == [at(decoded)] and "from index 4 on along axis 1" in found["detail"]
    assert found["remedy"].startswith("Adding 4 agrees")


def test_a_mistake_that_only_padded_rows_have_says_so():
    lengths = 6, 3, 6

    def batched(x):
        real = torch.arange(6) < torch.tensor(lengths)[:, None]
        total = (F.gelu(F.layer_norm(x, (16,)) @ W[0]) * real[..., None]).sum(1)
        return total / 6  # here

    def by_rows(x):
        return torch.stack(
            [F.gelu(F.layer_norm(row[:n], (16,)) @ W[0]).mean(0) for row, n in zip(x, lengths, strict=True)]
        )

    (found,) = against(batched, by_rows, X)
    assert places([found]) == [at(batched)] and "only at index 1 along axis 0" in found["detail"]


def test_the_ops_that_keep_a_cache_from_the_bits_of_a_whole_pass_are_named():
    found = against(decoded, whole, X, bits=True)
    assert bool(found) == (not torch.equal(decoded(X), whole(X)))
    assert {one["verdict"] for one in found} <= {"bits"} and sum(
        one["share"] for one in found
    ) == pytest.approx(int(bool(found)))


# Every mistake.


def test_two_mistakes_with_no_matching_value_between_them_are_two_findings():
    def port(x):
        h = F.layer_norm(x @ W[0], (16,), eps=1e-2)  # epsilon
        h = F.silu(h)  # function
        return (h @ W[1]).tanh() @ W[2]

    found = against(port, lambda x: (F.gelu(F.layer_norm(x @ W[0], (16,))) @ W[1]).tanh() @ W[2], X)
    assert places(found) == [at(port, "epsilon"), at(port, "function")]


def test_findings_that_leave_a_gap_say_so():
    assert "do not close the gap" in notes(lambda x: decoded(x, restart=2) * 1.5, whole, X)


def test_a_table_is_named_at_its_first_use_with_the_line_that_builds_the_other():
    table = (torch.arange(6.0)[:, None] / torch.arange(2, 18)).sin()

    def port(x):
        return (x + table) @ W[0]  # here

    def original(x):
        built = (torch.arange(6.0)[:, None] / torch.arange(1, 17)).sin()  # here
        return (x + built) @ W[0]

    (found,) = against(port, original, X)
    assert (*places([found]), *places([found], "baseline_source")) == (at(port), at(original))
    assert "table that was built before the run" in found["detail"]


# What the given numbers hide.


def test_a_branch_that_no_input_takes_is_probed():
    def huber(x, slope):
        return torch.where(x.abs() < 10, x * x / 2, slope * (x.abs() - 5))  # here

    def original(x):
        return F.huber_loss(x, torch.zeros_like(x), reduction="none", delta=10.0)

    assert against(lambda x: huber(x, 10), original, X) == []
    (found,) = against(lambda x: huber(x, 9), original, X)
    assert places([found]) == [at(huber)] and "x multiplied by 8" in found["detail"]


def test_a_mask_of_ones_is_probed():
    def pooled(x, mask, count):
        return (x.tanh() * mask[..., None]).sum(1) / count  # here

    def original(x, mask):
        return pooled(x, mask, mask.sum(1, keepdim=True))

    mask = torch.ones(3, 6, dtype=torch.int64)
    assert against(original, original, X, mask) == []
    (found,) = against(lambda x, mask: pooled(x, mask, 6), original, X, mask)
    assert "the last position of mask masked" in found["detail"]


def test_a_guard_that_no_dtype_shows_is_no_mistake():
    assert against(lambda x: torch.where(x > 20, x, x.exp().log1p()), lambda x: x.exp().log1p(), X) == []
    assert against(F.normalize, lambda x: x / x.norm(dim=1, keepdim=True), X) == []


def test_what_cannot_be_probed_is_said():
    bias = torch.zeros(16)
    assert "Not probed" in notes(lambda x: x.tanh() + bias, torch.tanh, X)

    def looks(x):
        return x.tanh() + bias if bias.sum() == 0 else x

    assert "Not probed" in notes(looks, lambda x: x.tanh() + bias, X)


# One model against itself.


@pytest.mark.parametrize("xp", [torch, jnp])
def test_a_row_that_sees_other_rows_is_named(xp):
    def scaled(w, x):
        h = xp.tanh(x @ w)
        peak = abs(h).max()  # here
        return (h / peak) @ w

    args = (W[0], X) if xp is torch else (W[0].numpy(), X.numpy())
    assert rows(lambda w, x: xp.tanh(x @ w), *args, batch_axes=[None, 0], causal_axes=[None, 1]) == []
    (found,) = rows(scaled, *args, batch_axes=[None, 0])
    assert (found["verdict"], *places([found])) == ("leak", at(scaled))


@pytest.mark.parametrize("diagonal", [0, 1])
def test_a_mask_that_lets_a_position_see_the_next_is_named(diagonal):
    def attend(x):
        q, k, v = projected(x, torch.arange(x.shape[1]))
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(diagonal)  # here
        return (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v

    found = rows(attend, X, causal_axes=[1])
    assert [(one["verdict"], *places([one])) for one in found] == [("leak", at(attend))] * diagonal


def test_a_length_that_changes_earlier_positions_is_a_leak():
    def stretched(x):
        angles = torch.arange(x.shape[1]) / x.shape[1]  # here
        return x + angles.sin()[:, None]

    assert places(rows(stretched, X, causal_axes=[1])) == [at(stretched)]


def test_axes_that_cannot_be_checked_are_no_all_clear():
    assert [one["verdict"] for one in rows(lambda x: x.sin().sum(), X, batch_axes=[0])] == ["unchecked"]
    assert [one["verdict"] for one in rows(lambda x: x.sin().view(3, 96), X, batch_axes=[0])] == ["unchecked"]
    for axes, words in (
        ([0, 0], "2 entries"),
        ([3], "axis 3"),
        ([None], "one length"),
        (["a"], "an axis or null"),
    ):
        with pytest.raises(Refusal, match=words):
            rows(torch.sin, X, batch_axes=axes)


def test_bits_that_depend_on_the_batch_are_named_on_request():
    def summed(x):
        h = x.sin()
        halves = len(x) > 1
        return h[..., :8].sum(-1) + h[..., 8:].sum(-1) if halves else h.cumsum(-1)[..., -1]  # here

    assert rows(summed, X, batch_axes=[0]) == []
    assert {(one["verdict"], *places([one])) for one in rows(summed, X, batch_axes=[0], bits=True)} == {
        ("bits", at(summed))
    }


def test_the_axes_are_keys_of_the_command_line(opdiff):
    model = "model=tests.models.in_torch"
    run = opdiff(f"{model}:batch_statistics", "batch_axes=[0]", "fail_on=diff")
    assert (run.code, [one["verdict"] for one in run.findings]) == (1, ["leak"])
    assert opdiff(f"{model}:clean", "batch_axes=[ 0 ]", "causal_axes=1", "fail_on=diff").code == 0
    opdiff("batch_axes=[0]", "ops=exp").refused("model=")


def test_large_weights_that_are_widened_in_blocks_or_once_give_the_same_numbers():
    x, table, w = in_torch(normal(4, 256), normal(70_000, 256), normal(256, 256) / 16)

    def steps(x, table, w):
        return torch.cat([row @ w.T for row in x.split(1)]) @ table.T

    (wide,) = Trace.of(
        torch_graph(steps, x, table, w), replace(LIMITS, given_model_bytes=1 << 30)
    ).wide_outputs
    true = steps(x.double(), table.double(), w.double())
    torch.testing.assert_close(torch.tensor(wide), true, rtol=0, atol=1e-12)


def test_a_cache_that_grows_counts_towards_the_limit_and_its_views_do_not():
    (x,) = in_torch(normal(64, 256))

    def grown(x):
        return functools.reduce(lambda cache, row: torch.cat([cache, row]), x.split(1))

    def viewed(x):
        return [x[:end] for end in range(1, 65)]

    assert len(Trace.of(torch_graph(viewed, x), LIMITS).outputs) == 64
    with pytest.raises(Refusal, match=r"limits\.model_bytes"):
        Trace.of(torch_graph(grown, x), LIMITS)
