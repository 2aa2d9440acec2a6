"""A new check is one file, and runs on the graphs of both front ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opdiff.checks.run import Run
from tests.explaining import at, places, rows
from tests.graphs import jax_graph, torch_graph
from tests.saturation import saturated_softmaxes

PEAKED = np.array([[0, 200, 1], [0, 1, 2]], np.float32)


def by_hand(xp, x):
    powers = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


PROGRAMS = {
    "jax": (jax_graph, lambda x: jax.nn.softmax(x)),
    "jax bfloat16": (jax_graph, lambda x: jax.nn.softmax(x.astype(jnp.bfloat16))),
    "jax where": (jax_graph, lambda x: jax.nn.softmax(x, where=x != 1)),
    "jax by hand": (jax_graph, lambda x: by_hand(jnp, x)),
    "torch": (torch_graph, lambda x: torch.softmax(x, -1)),
    "torch bfloat16": (torch_graph, lambda x: torch.softmax(x.bfloat16(), -1)),
    "torch attention": (
        torch_graph,
        lambda x: F.scaled_dot_product_attention(torch.zeros(2, 3), torch.eye(3), torch.eye(3), x),
    ),
    "torch by hand": (torch_graph, lambda x: by_hand(torch, x)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_one_hot_row_with_several_unmasked_entries_is_reported(name):
    def found(x):
        front_end, fn = PROGRAMS[name]
        return [one.fault.reason for one in saturated_softmaxes(Run.of(front_end(fn, x)))]

    assert found(PEAKED) == ["its softmax saturates: 1 of 2 rows are exactly one-hot"]
    assert not found(PEAKED / 100)
    for mask in (-np.inf, -1e9, -1e4):
        assert not found(np.array([[0, mask, mask], [0, 1, 2]], np.float32))


def test_explain_names_the_line(monkeypatch):
    monkeypatch.setattr("opdiff.checks.model.CHECKS", (saturated_softmaxes,))

    def fn(x):
        return jax.nn.softmax(x)  # here

    found = rows(fn, PEAKED)
    assert places(found) == [at(fn)]
    assert found[0]["summary"].startswith("its softmax saturates")
    assert not rows(fn, PEAKED / 100)
