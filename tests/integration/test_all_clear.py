"""An all-clear is earned: wrong programs that once passed, and right ones that were blamed."""

import collections
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.interpreters import mlir

from tests.explaining import at, in_torch, matches, normal, places, rows
from tests.runs import Command

X, A, B = normal(8, 16), normal(16, 16) / 4, normal(16, 16, seed=1) / 4
KEEP = np.tril(np.ones((8, 16), bool))


def verdicts(found):
    return [row["verdict"] for row in found]


# Bounds


def backend_with_faulty_dots():
    """Its bfloat16 dot gives zeros, and its float16 dot adds in float16."""

    def faulty(a, b, **_):
        terms = a.T[:, :, None] * b[:, None]
        if a.dtype == jnp.float16:
            return jax.lax.scan(lambda total, term: (total + term, None), terms[0], terms[1:])[0]
        return terms.sum(0) * (a.dtype != jnp.bfloat16)

    def fn(a, b):
        return jnp.bfloat16(a) @ jnp.bfloat16(b), jnp.float16(a) @ jnp.float16(b)

    lowering = mlir.lower_fun(faulty, multiple_results=False)
    mlir.register_lowering(jax.lax.dot_general_p, lowering, platform="cpu")
    return fn, (normal(8, 512), normal(512, 32))


def test_a_long_narrow_dot_may_not_be_zero_or_add_in_its_own_dtype(tmp_path):
    model = f"model={__file__}:backend_with_faulty_dots"
    run = Command(
        tmp_path, "cluster=inline", "fail_on=diff", "investigate=0", "mode=accuracy", model
    ).finish()
    said = {one["dtype"]: one["detail"] for one in run.findings if one["verdict"] == "kernel"}
    assert run.code == 1 and "short accumulator in float16" in said["float16"]
    assert "accumulator" not in said["bfloat16"]


# What was not checked


def through_numpy(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)  # here


def test_explain_returns_a_derivative_that_it_did_not_check():
    @jax.custom_vjp
    def wrong(x):
        return jnp.tanh(x)

    def loss(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2), (0, wrong(x)))[1].sum()

    wrong.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (2 * g,))
    (found,) = rows(loss, X, grad=True)
    assert found["verdict"] == "unchecked" and "its derivative was not checked" in found["detail"]


def test_a_callback_is_the_same_row_in_explain_the_files_and_the_gate(opdiff, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    gate = "mode=accuracy", f"model={__file__}:callback_model", "fail_on=diff"
    (found,), run = rows(through_numpy, X), opdiff(*gate)
    assert (found["verdict"], places([found])) == ("unchecked", [at(through_numpy)])
    assert run.code == 1 and "0 findings, 1 unchecked" in run.out and "unchecked" in verdicts(run.rows)
    assert [(one["verdict"], one["detail"]) for one in run.findings] == [("unchecked", found["detail"])]
    (tmp_path / "known.yaml").write_text(
        "known: [{verdict: unchecked, op: pure_callback, reason: host code}]"
    )
    run = opdiff(*gate, "known=known.yaml")
    assert run.code == 0 and [one["known"] for one in run.findings] == ["True"]


def callback_model():
    return through_numpy, (X,)


def test_a_loop_says_that_it_dropped_its_float64_run():
    found = rows(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: through_numpy(y), x), X[0])
    assert any(one["verdict"] == "unchecked" and "later rounds" in one["detail"] for one in found)


def test_a_rule_that_cannot_be_checked_is_unchecked_at_its_line():
    @jax.custom_jvp
    def sine(x):
        return through_numpy(x)

    def loss(x):
        return sine(x)  # here

    sine.defjvps(lambda tangent, *_: tangent)
    assert ("unchecked", at(loss)) in [(one["verdict"], *places([one])) for one in rows(loss, X, grad=True)]


def test_the_derivative_by_a_complex_argument_is_unchecked():
    assert verdicts(rows(lambda z, x: jnp.abs(z) * x, X + 1j, X, grad=True)) == ["unchecked"]


def test_explain_runs_everything_twice():
    found = rows(lambda x: x + jax.lax.rng_uniform(0.0, 1.0, x.shape), X)
    assert "unstable" in [one["cause"] for one in found]


def test_an_error_that_no_single_line_answers_for_is_a_finding():
    def chaos(x):
        for _ in range(12):
            x = 3.9 * x * (1 - x)
            x = x * (3.9 - 3.9 * x)
            x = (1 - x) * x * 3.9
            x = (1 - x) * 3.9 * x
        return x

    assert set(verdicts(rows(chaos, np.linspace(0.2, 0.8, 64, dtype="f")))) == {"formula"}


# Outputs


Gaussian = collections.namedtuple("Gaussian", "mean logvar")
FORMS = {
    "dictionary": lambda mean, logvar: {"mean": mean, "logvar": logvar},
    "named tuple": Gaussian,
    "nested": lambda mean, logvar: ({"mean": mean, "logvar": logvar},),
}


def test_a_port_may_not_leave_out_an_output():
    (found,) = rows(lambda x, a: (x,), X, A, baseline=(lambda x, a: (x, jnp.tanh(x @ a)), (X, A)))
    assert found["verdict"] == "unchecked"
    assert "output[1] (8, 16)" in found["detail"] and "on purpose" in found["detail"]


def test_a_missing_output_does_not_hide_behind_a_mistake_or_in_an_object():
    def original(x):
        return F.gelu(x), types.SimpleNamespace(keys=x.sin())

    found = rows(jax.nn.gelu, X, baseline=(original, in_torch(X)))
    assert verdicts(found) == ["port", "unchecked"] and "output[1].keys" in found[1]["detail"]


def lacking_port():
    return jnp.tanh, (X,)


def original_with_two_outputs():
    return lambda x: (x.tanh(), x.sin()), in_torch(X)


def test_a_missing_output_fails_the_gate_until_it_is_accepted(opdiff, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    gate = f"model={__file__}:lacking_port", f"baseline.model={__file__}:original_with_two_outputs"
    run = opdiff(*gate, "fail_on=diff", "accept=known.yaml")
    assert run.code == 1 and verdicts(run.findings) == ["unchecked"]
    assert opdiff(*gate, "fail_on=diff", "known=known.yaml").code == 0


@pytest.mark.parametrize("theirs", FORMS)
@pytest.mark.parametrize("ours", FORMS)
def test_named_outputs_may_not_change_places(ours, theirs):
    original = (lambda x, a, b: FORMS[theirs](x @ a, x @ b)), in_torch(X, A, B)
    assert not rows(lambda x, a, b: FORMS[ours](x @ a, x @ b), X, A, B, baseline=original)
    (found,) = rows(lambda x, a, b: FORMS[ours](x @ b, x @ a), X, A, B, baseline=original)
    assert found["verdict"] == "port" and "mean" in found["detail"] and "logvar" in found["detail"]


def test_outputs_of_a_tuple_may_change_places_only_if_their_shapes_tell_them_apart():
    original = (lambda x, a, b: (x @ a, x @ b)), (X, A, B)
    assert verdicts(rows(lambda x, a, b: (x @ b, x @ a), X, A, B, baseline=original)) == ["port"]
    assert not rows(lambda x, a: (a @ a, x @ a), X, A, baseline=(lambda x, a: (x @ a, a @ a), (X, A)))


def test_exchanged_outputs_do_not_pass_for_an_extra_one_a_field_s_name_or_their_size():
    pair, named = (lambda x: (jnp.sin(x), jnp.cos(x))), (lambda x: Gaussian(jnp.sin(x), jnp.cos(x)))
    assert verdicts(rows(lambda x: (*pair(x)[::-1], 2 * x), X, baseline=(pair, (X,)))) == ["port"]
    assert verdicts(rows(lambda x: pair(x)[::-1], X, baseline=(named, (X,)))) == ["port"]
    losses = (lambda x: {"loss": x.sum(), "per_row": x.sum(1)}), (X,)
    assert verdicts(rows(lambda x: {"loss": x.sum(1), "per_row": x.sum()}, X, baseline=losses)) == ["port"]


def test_gradients_may_be_in_the_order_of_their_weights():
    def loss(a, b):
        return jnp.tanh(jnp.tanh(X @ a) @ b).sum()

    reordered = jax.grad(lambda b, a: loss(a, b), (0, 1))
    assert not rows(reordered, B, A, baseline=(jax.grad(loss, (0, 1)), (A, B)))
    assert rows(lambda b, a: (X @ b, X @ a), B, A, baseline=(lambda a, b: (X @ a, X @ b), (A, B)))


def test_an_index_in_a_list_is_not_the_number_in_a_layer_s_name():
    def original(x):
        return {f"{2 * layer}.bias": torch.tanh(x * (layer + 2)) for layer in range(3)}

    def port(x):
        return [{"bias": jnp.tanh(x * (layer + 2))} for layer in range(3)]

    assert not rows(port, X, baseline=(original, in_torch(X)))


# Gradients


def test_a_nan_gradient_is_no_kink():
    def loss(e):
        length = jnp.linalg.norm(e, axis=1, keepdims=True)  # here
        return jax.nn.logsumexp((e / jnp.where(length == 0, 1.0, length)) @ A, 1).sum()

    assert places(rows(loss, X * (np.arange(8) != 2)[:, None], grad=True))[:1] == [at(loss)]


def test_a_nan_gradient_does_not_pass_for_a_mask_s():
    one_hot = np.float32([[0, 1], [0, 0]])
    assert verdicts(rows(lambda x: jnp.linalg.norm(x, axis=-1).sum(), one_hot, grad=True)) == ["derivative"]


def test_each_line_with_an_infinite_gradient_is_a_finding():
    def loss(x, y):
        root = jnp.sqrt(x)  # root
        return root + jnp.arccos(y)  # angle

    found = rows(loss, np.float32([0, 2, 3]), np.float32([0.5, 1, 0.2]), grad=True)
    assert {(one["verdict"], one["cause"]) for one in found} == {("derivative", "inf")}
    assert set(places(found)) == {at(loss, "root"), at(loss, "angle")}


@pytest.mark.parametrize("logit", [15, 21, 25, 30, 37, 60])
def test_a_saturated_function_has_its_derivative_checked(logit):
    found = rows(lambda x: jax.nn.log_softmax(x)[0], np.float32([logit, 1]), grad=True)
    # Its value does lose its digits in float32, wherever float64 still has some.
    assert verdicts(found) == (["formula"] if logit < 60 else [])


# Kernels


@pytest.mark.parametrize(
    "kernel", [lambda x: x * 2, lambda x: jnp.where(KEEP, x * 2, jnp.nan)], ids=["no mask", "NaN"]
)
def test_a_kernel_must_have_the_infinities_of_its_reference(kernel):
    assert not matches(kernel, lambda x: np.where(KEEP, x * 2, -np.inf), X, dtypes="float32")


def test_a_kernel_need_not_overflow_where_a_plain_reference_does():
    assert matches(jax.nn.softplus, lambda x: np.log1p(np.exp(x)), X)


def test_nan_on_both_sides_checks_nothing():
    assert not matches(lambda x: x * jnp.nan, lambda x: x * np.nan, X)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: (jnp.tanh(x) * 1.01).astype(jnp.bfloat16),
        lambda x: jnp.tanh(x).astype(jnp.float16),
        lambda x: jnp.tanh(x).astype(jnp.int32),
    ],
    ids=["1% off", "float16", "int32"],
)
def test_a_kernel_cannot_widen_its_own_bound(kernel):
    assert not matches(kernel, np.tanh, normal(8, 512), dtypes="float32")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_a_reference_can_ask_for_a_narrow_result(dtype):
    def reference(x):
        return jnp.tanh(x).astype(dtype)

    assert matches(reference, reference, X) and not matches(lambda x: reference(x * 0.8), reference, X)


@pytest.mark.parametrize("term", [4095, 0, 1234])
@pytest.mark.parametrize("scale", [1, 0.3], ids=["sum", "scaled"])
@pytest.mark.parametrize("signs", [np.positive, np.abs], ids=["both signs", "one sign"])
def test_a_kernel_may_not_drop_a_term(term, scale, signs):
    def kernel(a, b):
        return jnp.delete(a, term, 1) @ jnp.delete(b, term, 0) * scale

    assert not matches(
        kernel,
        lambda a, b: a @ b * scale,
        signs(normal(16, 4096)),
        signs(normal(4096, 16)),
        dtypes="bfloat16",
    )


@pytest.mark.parametrize(("dtype", "least"), [("bfloat16", 1e-4), ("float32", 1e-8)])
def test_a_kernel_may_not_drop_small_probabilities(dtype, least):
    def cut(x):
        p = jax.nn.softmax(x)
        return jnp.where(p < least, 0, p)

    assert not matches(cut, jax.nn.softmax, normal(8, 512) * 4, dtypes=dtype)
    assert matches(jax.nn.softmax, jax.nn.softmax, normal(8, 512) * 4, dtypes=dtype)


# False findings


@pytest.mark.parametrize("grad", [False, True])
def test_a_mask_of_logarithms_is_a_mask(grad):
    mask = jnp.tril(jnp.ones((8, 8)))
    assert not rows(lambda x, mask: jax.nn.log_softmax(x + jnp.log(mask)), normal(8, 8), mask, grad=grad)
    assert not rows(lambda x: jax.nn.log_softmax(x + jnp.log1p(mask - 1)), normal(8, 8), grad=grad)


@pytest.mark.parametrize("masked", [jnp.log, lambda mask: jnp.where(mask, 0, -jnp.inf)], ids=["log", "where"])
def test_a_mask_may_not_reach_the_loss(masked):
    def loss(x, mask):
        return -jax.nn.log_softmax(x + masked(mask))[:, 3].mean()

    (found,) = rows(loss, normal(8, 8), jnp.tril(jnp.ones((8, 8))))
    assert (found["verdict"], found["cause"]) == ("formula", "inf")


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: jnp.minimum(x, 0) * 1000, np.float16([1, -100, 3, -200])),
        (lambda x: jnp.log(jax.nn.softmax(x)), np.float32([[1000, 0], [0, 1000]])),
        (lambda p: -jnp.log(p)[:, 0], np.eye(2, dtype="f")),
    ],
    ids=["overflow", "underflow", "infinite loss"],
)
def test_other_infinities_are_no_mask(fn, x):
    assert {(one["verdict"], one["cause"]) for one in rows(fn, x)} == {("formula", "inf")}


def test_a_state_may_start_at_minus_infinity():
    assert not rows(lambda x: (jnp.tanh(x), -jnp.inf * jnp.ones(4)), X)


def test_inference_mode_draws_no_random_numbers():
    def original(x):
        with torch.inference_mode():
            x = F.dropout(F.dropout(x * 2, 0.0), 0.5, training=False)[None, None] / 2
            return F.scaled_dot_product_attention(x, x, x)[0, 0] * 2

    assert not rows(lambda x: jax.nn.softmax(x @ x.T / 4) @ x * 2, X, baseline=(original, in_torch(X)))


@pytest.fixture
def with_tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def test_pytorch_s_new_setting_of_precision_is_read(opdiff, with_tf32):
    assert not rows(jnp.matmul, X, A, baseline=(torch.matmul, in_torch(X, A)))
    assert opdiff("ops=neg", "inputs=normal", "fail_on=diff").code == 0
