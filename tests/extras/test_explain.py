"""`opdiff.explain`, and what a comparison says of arguments, rounding and what it cannot compare."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opdiff
from opdiff.examples import transformer

NORMAL = np.random.default_rng(0).standard_normal
X, W, V, B = (NORMAL(shape, np.float32) for shape in ((5, 8), (8, 8), (8, 8), (8,)))


def mlp(p, x):
    h = jnp.tanh(x @ p["first"] + p["bias"])
    return h @ p["second"]


def torch_mlp(x, w, v, b):
    return F.linear(F.linear(x, w, b).tanh(), v)


PARAMS = {"first": W.T, "second": V.T, "bias": B}
ORIGINAL = torch_mlp, tuple(map(torch.tensor, (X, W, V, B)))


def notes(table):
    return table.schema.metadata[b"notes"].decode()


def said(fn, *args, baseline=ORIGINAL):
    return [one["summary"] for one in opdiff.explain(fn, *args, baseline=baseline).to_pylist()]


def test_it_finds_what_the_command_does_and_leaves_nothing(opdiff, tmp_path):
    from opdiff import explain

    fn, args = transformer.one_pass_variance()
    before = dict(jax.config.values)
    table = explain(fn, *args)
    assert not list(tmp_path.iterdir()) and jax.config.values == before
    command = opdiff("mode=accuracy", "model=opdiff.examples.transformer:one_pass_variance").findings
    columns = ("verdict", "op_name", "source", "detail")
    assert [[one[key] for key in columns] for one in table.to_pylist()] == [
        [one[key] for key in columns] for one in command if one["known"] == "False"
    ]
    assert len(table) and table.schema.names == [*command[0], "summary"]
    fn, args = transformer.clean()
    assert explain(fn, *args).schema.names == table.schema.names and not len(explain(fn, *args))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"second": V}, "p['second'] is the original's v with its axes in the wrong order"),
        ({"second": V.T[::-1]}, "p['second'] is the original's v, flipped"),
        ({"bias": 0 * B}, "p['bias'] is 0 throughout, as if it was never loaded from b"),
        ({"bias": 2 * B}, "p['bias'] has other values than the original's b"),
        ({"first": V.T, "second": W.T}, "p['first'] holds the original's v, where that uses w"),
    ],
)
def test_a_wrong_weight_is_named_by_its_path_on_both_sides(changes, words):
    assert words in said(mlp, PARAMS | changes, X)[0]


def test_a_weight_that_the_port_lacks_is_named():
    (text,) = said(lambda p, x: jnp.tanh(x @ p["first"]) @ p["second"], PARAMS, X)
    assert "missing" in text and "The port has no copy of the original's b" in text


def test_other_inputs_and_an_unloaded_checkpoint_are_one_finding_each():
    (text,) = said(mlp, PARAMS, X + 1)
    assert "x has other values than the original's x" in text
    (text,) = said(mlp, jax.tree.map(np.sin, PARAMS), X)
    assert "3 of its 4 arguments" in text and "p['first']" in text and "(w, b, v)" in text


def test_a_live_dropout_is_named_with_the_way_out():
    def original(x, w, v, b):
        return F.linear(F.dropout(F.linear(x, w, b).tanh(), 0.3), v)

    def port(p, x, key):
        h = jnp.tanh(x @ p["first"] + p["bias"])
        return jnp.where(jax.random.bernoulli(key, 0.7, h.shape), h / 0.7, 0) @ p["second"]

    live = original, ORIGINAL[1]
    for fn, args, baseline, who in (
        (mlp, (), live, "the original draws"),
        (port, (jax.random.key(0),), live, "both draw"),
        (port, (jax.random.key(0),), ORIGINAL, "the port draws"),
    ):
        (finding,) = opdiff.explain(fn, PARAMS, X, *args, baseline=baseline).to_pylist()
        assert f"{who} random numbers" in finding["detail"] and "eval()" in finding["remedy"]


def test_a_narrow_cast_is_a_slip_unless_the_port_is_given_narrow_arguments():
    def cast(p, x):
        return mlp(p, x.astype(jnp.bfloat16))

    (text,) = said(cast, PARAMS, X)
    assert "in bfloat16, and the original in float32" in text
    table = opdiff.explain(mlp, *jax.tree.map(jnp.bfloat16, (PARAMS, X)), baseline=ORIGINAL)
    assert not len(table) and "has bfloat16" in notes(table) and "they agree in float64" in notes(table)


def test_a_dot_s_precision_is_named():
    def port(p, x):
        h = jnp.tanh(x @ p["first"] + p["bias"])
        return jnp.dot(h, p["second"], precision="BF16_BF16_F32")

    line = inspect.getsourcelines(port)[1] + 2
    assert f"test_explain.py:{line} has bfloat16" in notes(opdiff.explain(port, PARAMS, X, baseline=ORIGINAL))


def test_a_weight_that_was_computed_as_it_was_loaded_hides_no_epsilon():
    mean, variance, x = torch.tensor(B), torch.tensor(V[0] ** 2 + 0.5), torch.tensor(X)
    original = (lambda x: F.batch_norm(x, mean, variance, eps=1e-5).tanh()), (x,)

    def folded(epsilon):
        scale = 1 / np.sqrt(variance.numpy() + np.float32(epsilon))
        return said(lambda s, t, x: jnp.tanh(x * s + t), scale, -B * scale, X, baseline=original)

    assert not folded(1e-5) and folded(1e-6)


def test_what_was_not_compared_is_said():
    table = opdiff.explain(lambda p, x: (mlp(p, x), jnp.sin(x)), PARAMS, X, baseline=ORIGINAL)
    assert "only the port has it: output[1] (5, 8)" in notes(table) and "that were compared" in notes(table)
    assert "another order of axes" in notes(
        opdiff.explain(lambda *a: mlp(*a).T, PARAMS, X, baseline=ORIGINAL)
    )


@pytest.mark.parametrize(("factor", "words"), [(0.0, "zeros or constants"), (np.nan, "NaN on both sides")])
def test_outputs_that_prove_nothing_are_refused(factor, words):
    with pytest.raises(opdiff.Refusal, match=words):
        opdiff.explain(
            lambda x: jnp.sin(x) * factor, X, baseline=(lambda x: x.cos() * factor, ORIGINAL[1][:1])
        )


def test_an_output_that_lacks_a_row_is_a_slip():
    assert "has the shape (4, 8)" in said(lambda *a: mlp(*a)[:-1], PARAMS, X)[0]


@pytest.mark.parametrize(
    ("leave", "like"),
    [(lambda y: y.mean().item(), jnp.mean), (lambda y: y.numpy().T[1:], lambda y: y.T[1:])],
)
def test_an_output_that_has_left_pytorch_is_followed_back(leave, like):
    original = (lambda x: leave(F.gelu(x))), ORIGINAL[1][:1]
    assert not said(lambda x: like(jax.nn.gelu(x, False)), X, baseline=original)
    assert "tanh form" in said(lambda x: like(jax.nn.gelu(x)), X, baseline=original)[0]


def test_an_ill_conditioned_solve_is_compared_in_float64():
    matrix = np.float32(W @ W.T @ W)
    original = torch.linalg.solve, (torch.tensor(matrix), torch.tensor(X.T))
    table = opdiff.explain(jnp.linalg.solve, matrix, X.T, baseline=original)
    assert not len(table) and "opaque" not in notes(table)


def test_equal_classes_do_not_hide_a_slip():
    original = (lambda x, w: (F.gelu(x @ w) @ w).argmax(-1)), ORIGINAL[1][:2]
    assert "tanh form" in said(lambda x, w: (jax.nn.gelu(x @ w) @ w).argmax(-1), X, W, baseline=original)[0]


def test_an_output_with_two_equal_axes_exchanged_is_a_slip():
    x = NORMAL((2, 3, 4, 4), np.float32)
    (text,) = said(lambda x: jnp.tanh(x).swapaxes(2, 3), x, baseline=(torch.tanh, (torch.tensor(x),)))
    assert "transpose" in text


def test_a_library_function_that_was_compiled_before_gets_the_line_that_calls_it_now():
    def port(x):
        return x / jnp.std(x, axis=-1, keepdims=True)

    jnp.std(jnp.asarray(X), axis=-1, keepdims=True)
    original = (lambda x: x / x.std(-1, keepdim=True)), ORIGINAL[1][:1]
    (finding,) = opdiff.explain(port, X, baseline=original).to_pylist()
    assert finding["source"].endswith(f":{inspect.getsourcelines(port)[1] + 1}")
    assert finding["remedy"] == "ddof=1 agrees"
