"""A few steps of Optax or Flax against PyTorch's: the finding names the hyperparameter or the convention."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import torch

from tests.explaining import in_torch, normal, rows

W, X = normal(8, 4), normal(3, 6, 8) * jnp.array([3.0, 1.0, 0.2])[:, None, None]


def against(optimiser, make_theirs):
    def ours(w, batches):
        state = optimiser.init(w)
        for x in batches:
            updates, state = optimiser.update(jax.grad(lambda w, x=x: ((x @ w) ** 2).mean())(w), state, w)
            w = optax.apply_updates(w, updates)
        return w

    def theirs(w, batches):
        optimiser = make_theirs([w := w.clone().requires_grad_()])
        for x in batches:
            optimiser.zero_grad()
            ((x @ w) ** 2).mean().backward()
            optimiser.step()
        return w.detach()

    return rows(ours, W, X, baseline=(theirs, in_torch(W, X)))


def test_a_number_that_is_used_in_several_places_is_one_finding_with_its_name():
    assert against(optax.adam(0.1), lambda w: torch.optim.Adam(w, 0.1)) == []
    (found,) = against(optax.adam(0.1, b2=0.99), lambda w: torch.optim.Adam(w, 0.1))
    assert "b2" in found["summary"] + found["remedy"] and "0.999" in found["remedy"]


def test_the_order_of_amsgrad_is_named():
    (found,) = against(optax.amsgrad(0.1), lambda w: torch.optim.Adam(w, 0.1, amsgrad=True))
    assert "AMSGrad" in found["detail"]


def running_statistics(momentum):
    def ours(x):
        norm = nn.BatchNorm(use_running_average=False, momentum=momentum)
        y, state = norm.apply(norm.init(jax.random.key(0), x), x, mutable=["batch_stats"])
        return y, state["batch_stats"]["mean"], state["batch_stats"]["var"]

    def theirs(x):
        norm = torch.nn.BatchNorm1d(8)
        return norm(x), norm.running_mean, norm.running_var

    found = rows(ours, X[0], baseline=(theirs, in_torch(X[0])))
    return " ".join(f"{one['detail']} {one['remedy']}" for one in found)


def test_a_norm_s_variance_and_momentum_are_named():
    assert "running variance" in running_statistics(0.9) and "momentum" not in running_statistics(0.9)
    assert "momentum" in running_statistics(0.1)
