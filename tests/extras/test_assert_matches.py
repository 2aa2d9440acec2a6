"""`assert_matches` passes right kernels, fails wrong ones, and names bad input."""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from opdiff.testing import assert_matches

DTYPES = ["float32", "bfloat16"]


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def with_larger_gradient(fn):
    @jax.custom_vjp
    def larger(*args):
        return fn(*args)

    larger.defvjp(partial(jax.vjp, fn), lambda pull, g: tuple(1.05 * one for one in pull(g)))
    return larger


def layer_norm(x, scale, bias, *, eps=1e-5, one_pass=False, centre=True, inside=jnp.float32):
    wide = x.astype(inside or x.dtype)
    mean = wide.mean(-1, keepdims=True)
    if one_pass:
        variance = jnp.maximum((wide * wide).mean(-1, keepdims=True) - mean * mean, 0)
    else:
        variance = jnp.square(wide - mean).mean(-1, keepdims=True)
    return ((wide - mean if centre else wide) * lax.rsqrt(variance + eps) * scale + bias).astype(x.dtype)


def numpy_layer_norm(x, scale, bias):
    return (x - np.mean(x, -1, keepdims=True)) / np.sqrt(np.var(x, -1, keepdims=True) + 1e-5) * scale + bias


def softmax(*, subtract_max=True, drop_term=False):
    @jax.custom_vjp
    def fn(x):
        e = jnp.exp(x - x.max(-1, keepdims=True) if subtract_max else x)
        return e / e.sum(-1, keepdims=True)

    def backward(p, g):
        return (p * g if drop_term else p * (g - (p * g).sum(-1, keepdims=True)),)

    fn.defvjp(lambda x: (fn(x),) * 2, backward)
    return fn


def numpy_softmax(x):
    e = np.exp(x - np.max(x, -1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def attention(*, subtract_max=True, drop_term=False, other_order=False, block=16):
    """Flash attention: an online softmax, and a backward pass from the saved logsumexp."""
    dot = partial(jnp.dot, preferred_element_type=jnp.float32, precision="highest")

    def forward_kernel(q_ref, k_ref, v_ref, out_ref, lse_ref):
        q = q_ref[...]
        top = jnp.full((block, 1), -jnp.inf if subtract_max else 0.0)
        total, out = jnp.zeros((block, 1)), jnp.zeros(out_ref.shape)
        for start in range(0, k_ref.shape[0], block):
            k, v = k_ref[start : start + block], v_ref[start : start + block]
            scores = dot(q, k.T) * q.shape[1] ** -0.5
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True)) if subtract_max else top
            p, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            total = total * shrink + p.sum(-1, keepdims=True)
            out = out * shrink + dot(p.astype(v.dtype), v)
            top = new_top
        out_ref[...] = (out / total).astype(out_ref.dtype)
        lse_ref[...] = top + jnp.log(total)

    def recomputed(q, k):
        if other_order:
            return dot(q[:, :5], k[:, :5].T) + dot(q[:, 5:], k[:, 5:].T)
        # The forward pass's tiles: a product of another shape may round otherwise, and then not fit `lse`.
        q_tiles, k_tiles = (jnp.split(one, len(one) // block) for one in (q, k))
        return jnp.block([[dot(rows, columns.T) for columns in k_tiles] for rows in q_tiles])

    def backward_kernel(*refs):
        q, k, v, out, lse, g = (ref[...] for ref in refs[:6])
        p = jnp.exp(recomputed(q, k) * q.shape[1] ** -0.5 - lse)
        delta = 0 if drop_term else (out.astype(jnp.float32) * g).sum(-1, keepdims=True)
        ds = (p * (dot(g, v.T) - delta) * q.shape[1] ** -0.5).astype(q.dtype)
        for ref, value in zip(refs[6:], (dot(ds, k), dot(ds.T, q), dot(p.astype(g.dtype).T, g)), strict=True):
            ref[...] = value.astype(ref.dtype)

    def forward(q, k, v):
        def rows(width):
            return pl.BlockSpec((block, width), lambda i: (i, 0))

        whole = pl.BlockSpec(k.shape, lambda i: (0, 0))
        out, lse = pl.pallas_call(
            forward_kernel,
            [jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((len(q), 1), jnp.float32)],
            grid=(len(q) // block,),
            in_specs=[rows(q.shape[1]), whole, whole],
            out_specs=[rows(q.shape[1]), rows(1)],
            interpret=True,
        )(q, k, v)
        return out, (q, k, v, out, lse)

    def backward(saved, g):
        shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in saved[:3]]
        return tuple(pl.pallas_call(backward_kernel, shapes, interpret=True)(*saved, g))

    fn = jax.custom_vjp(lambda q, k, v: forward(q, k, v)[0])
    fn.defvjp(forward, backward)
    return fn


def plain_attention(q, k, v):
    return jax.nn.softmax(q @ k.T * q.shape[1] ** -0.5) @ v


def numpy_attention(q, k, v):
    return numpy_softmax(q @ k.T / np.sqrt(q.shape[1])) @ v


NORM, SOFTMAX, ATTENTION = [(8, 64), (64,), (64,)], [(8, 64)], [(32, 16)] * 3
RIGHT = {
    "norm": (layer_norm, layer_norm, NORM),
    "norm, NumPy": (layer_norm, numpy_layer_norm, NORM),
    "softmax": (softmax(), jax.nn.softmax, SOFTMAX),
    "softmax, NumPy": (softmax(), numpy_softmax, SOFTMAX),
    "attention": (attention(), plain_attention, ATTENTION),
}
# Each with the start of what it must be blamed for.
WRONG = {
    "norm, dropped mean": (partial(layer_norm, centre=False), numpy_layer_norm, NORM, "the result"),
    "norm, epsilon": (partial(layer_norm, eps=1e-6), numpy_layer_norm, NORM, "the result"),
    "norm, one pass": (partial(layer_norm, one_pass=True, inside=None), numpy_layer_norm, NORM, "the result"),
    "norm, 5%": (with_larger_gradient(layer_norm), layer_norm, NORM, "the gradient"),
    "norm, 5%, NumPy": (with_larger_gradient(layer_norm), numpy_layer_norm, NORM, "the gradient"),
    "softmax, dropped term": (softmax(drop_term=True), numpy_softmax, SOFTMAX, "the gradient"),
    "softmax, 5%": (with_larger_gradient(softmax()), jax.nn.softmax, SOFTMAX, "the gradient"),
    "softmax, no maximum": (softmax(subtract_max=False), numpy_softmax, SOFTMAX, "the result"),
    "attention, dropped term": (attention(drop_term=True), plain_attention, ATTENTION, "the gradient"),
    "attention, 5%": (with_larger_gradient(attention()), plain_attention, ATTENTION, "the gradient"),
    "attention, no maximum": (attention(subtract_max=False), numpy_attention, ATTENTION, "the result"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(name):
    fn, reference, shapes = RIGHT[name]
    seed = list(RIGHT).index(name)
    assert_matches(fn, reference, *normal(*shapes, seed=seed), dtypes=DTYPES, grad=True, seed=seed)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_even_in_bfloat16(name):
    fn, reference, shapes, blamed = WRONG[name]
    with pytest.raises(AssertionError, match=f"in bfloat16, {blamed} .*does not match"):
        assert_matches(fn, reference, *normal(*shapes), dtypes="bfloat16", grad=True)


@pytest.mark.parametrize(
    ("fn", "family"),
    [(partial(layer_norm, eps=1e-6), "random|tiny"), (partial(layer_norm, one_pass=True), "offset")],
)
def test_hard_inputs_find_what_the_example_hides(fn, family):
    x, scale, bias = normal(*NORM)
    with pytest.raises(AssertionError, match=f"in float32, the result .* on ({family}) values"):
        assert_matches(fn, numpy_layer_norm, 10 * x, scale, bias)


def test_scores_that_round_otherwise_in_the_backward_pass_fail():
    with pytest.raises(AssertionError, match=r"the gradient of args\[0\] .* offset values in args\[1\]"):
        assert_matches(attention(other_order=True), plain_attention, *normal(*ATTENTION), grad=True)


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(labels)), labels]


CAUSAL = np.where(np.tri(8), 0, -np.inf).astype(np.float32)
WEIGHTS = jnp.asarray(normal((8, 8))[0])
OTHERS = {
    "matmul": (jnp.matmul, np.matmul, normal((4, 64), (64, 4))),
    "integer labels": (cross_entropy, cross_entropy, [5 * normal((4, 8))[0], np.arange(4)]),
    "gelu": (jax.nn.gelu, jax.nn.gelu, normal((64,))),
    "kinks": (lambda x: x.max(-1), lambda x: np.asarray(x).max(-1), normal((4, 8))),
    "mask": (jax.nn.softmax, numpy_softmax, [normal((8, 8))[0] + CAUSAL]),
    "float32 constant": (
        *[lambda x: lax.dot(x.astype("float32"), WEIGHTS).astype(x.dtype)] * 2,
        normal((4, 8)),
    ),
    "trees": (
        *[lambda p, axis: {"sum": p["x"].sum(axis), "at": p["x"].argmax(axis)}] * 2,
        [{"x": WEIGHTS}, 1],
    ),
    "no jit": (*[lambda x: x * 2 if x.size and x[0] == x[0] else x] * 2, normal((4,))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_right_functions_pass(name):
    fn, reference, args = OTHERS[name]
    assert_matches(fn, reference, *args, dtypes=jnp.bfloat16, grad=True)


@pytest.mark.parametrize("dtype", ["f16", np.float64])
def test_other_dtypes_pass(dtype):
    assert_matches(jnp.exp, np.exp, *normal((16,)), dtypes=dtype, grad=True)


def test_a_reference_that_casts_to_float32_is_still_run_in_float64():
    def coarse(x):
        return jnp.exp(x.astype(jnp.float32)).astype(x.dtype)

    assert_matches(jnp.exp, coarse, *normal((16,)), dtypes="float64")
    with pytest.raises(AssertionError):
        assert_matches(coarse, coarse, *normal((16,)), dtypes="float64")


def test_signs_masks_and_other_arguments_stay():
    def reference(x, mask, steps, word):
        seen.append((np.asarray(x), mask, steps, word))
        return x + mask

    seen = []
    assert_matches(lambda x, mask, *_: x + mask, reference, np.ones((8, 8)), CAUSAL, np.arange(3), "word")
    assert min(x.min() for x, *_ in seen) > 0 and max(x.max() for x, *_ in seen) > 1000
    for _, mask, steps, word in seen:
        assert np.array_equal(mask, CAUSAL) and list(steps) == [0, 1, 2] and word == "word"


def test_a_failure_says_how_to_repeat_it():
    def message(**keywords):
        with pytest.raises(AssertionError) as failure:
            assert_matches(lambda x: jnp.exp(x) - 1, np.expm1, *normal((16,)), **keywords)
        return str(failure.value)

    first = message(dtypes=["bf16", "f32"], seed=7)
    assert re.search(r"tiny values in args\[0\]\n  worst element \[\d+\]: .*should be.*\n  error: .*%", first)
    assert first.endswith('seed=7, dtypes="bfloat16".')
    assert message(seed=7, dtypes="bfloat16") == first
    assert message(dtypes="bfloat16").splitlines()[1] != first.splitlines()[1]


def test_differences_name_the_wrong_element_of_a_gradient():
    def fn(x):
        return jnp.sin(x).at[5].set(lax.stop_gradient(jnp.sin(x[5])))

    with pytest.raises(AssertionError, match=r"worst element \[5\]: 0, should be -?\d"):
        assert_matches(fn, np.sin, np.ones(16), grad=True)


@pytest.mark.parametrize(
    ("reference", "keywords", "error", "words"),
    [
        (np.sum, {}, AssertionError, r"shape \(4,\), and the reference's has shape \(\)"),
        (lambda x: (x, x), {}, AssertionError, "different trees"),
        (lambda x: x * np.nan, {}, AssertionError, "on the example\n.*should be nan"),
        (lambda x: x.nothing, {}, ValueError, "the reference raised .*AttributeError"),
        (lambda x: np.sin(x, dtype=np.float32), {}, ValueError, "the reference returned float32"),
        (np.sin, {"dtypes": "bfloat61"}, ValueError, 'Did you mean "bfloat16"'),
        (np.sin, {"dtypes": jnp.int32}, ValueError, 'dtypes cannot be "int32"'),
        (np.sin, {"dtypes": []}, ValueError, "dtypes is empty"),
        (np.sin, {"seed": -1}, ValueError, "seed cannot be -1"),
        (np.ones(4), {}, TypeError, "reference must be a function"),
    ],
)
def test_bad_input_is_named(reference, keywords, error, words):
    with pytest.raises(error, match=words):
        assert_matches(jnp.sin, reference, *normal((4,)), **keywords)


def test_a_call_without_float_arrays_is_refused():
    with pytest.raises(ValueError, match="no argument is a float array"):
        assert_matches(jnp.add, np.add, np.arange(4), 2.0)


def test_importing_does_not_load_jax():
    code = "import sys; from opdiff.testing import assert_matches; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_test_in_jax_does_not_load_pytorch():
    code = (
        "import sys, numpy as np, jax.numpy as jnp; from opdiff.testing import assert_matches; "
        "assert_matches(jnp.sin, np.sin, np.ones(4), grad=True); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def tensors(*shapes, seed=0):
    return list(map(torch.from_numpy, normal(*shapes, seed=seed)))


def in_float32(fn):
    return lambda *args: fn(*(one.float() for one in args)).to(args[0].dtype)


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(ctx.saved_tensors[0].float(), g.float())

    return Function.apply


def torch_rms_norm(x, scale, eps=1e-5):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).type_as(x) * scale


def torch_layer_norm(x, scale, bias, correction=0):
    return (x - x.mean(-1, True)) / (
        x.var(-1, correction=correction, keepdim=True) + 1e-5
    ).sqrt() * scale + bias


def one_pass_layer_norm(x, scale, bias):
    variance = (x.square().mean(-1, True) - x.mean(-1, True).square()).relu()
    return (x - x.mean(-1, True)) / (variance + 1e-5).sqrt() * scale + bias


def torch_attention(q, k, v, diagonal=0):
    mask = torch.full((q.shape[-2],) * 2, -torch.inf).triu(1 + diagonal)
    return (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1).to(v.dtype) @ v


def torch_rotary(x, base=10000):
    angles = torch.arange(x.shape[0])[:, None] * base ** -(torch.arange(0, x.shape[1], 2) / x.shape[1])
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).to(
        x.dtype
    )


def split_matmul(a, b, end=None):
    pairs = zip(a[:, :end].split(32, 1), b[:end].split(32), strict=True)
    return sum(left.float() @ right.float() for left, right in pairs).to(a.dtype)


def softmax_backward(x, g):
    return x.softmax(-1) * (g - (g * x.softmax(-1)).sum(-1, True))


def torch_loss(x, **keywords):
    return F.cross_entropy(x.float(), torch.arange(len(x)), **keywords).to(x.dtype)


def torch_mlp(activation):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(64, 32), activation, torch.nn.Linear(32, 16))


ROWS, NORMED, HEADS = [(8, 64)], [(8, 64), (64,), (64,)], [(1, 2, 16, 8)] * 3
torch_softmax = partial(torch.softmax, dim=-1)
# The reference, a right kernel, a wrong one, and the shapes of the arguments.
TORCH_KERNELS = {
    "rms norm": (
        torch_rms_norm,
        lambda x, scale: F.rms_norm(x, (64,), scale, 1e-5),
        partial(torch_rms_norm, eps=1e-6),
        NORMED[:2],
    ),
    "layer norm": (
        torch_layer_norm,
        in_float32(lambda x, *affine: F.layer_norm(x, (64,), *affine)),
        one_pass_layer_norm,
        NORMED,
    ),
    "variance": (
        lambda x: np.var(x, -1),
        lambda x: x.var(-1, correction=0),
        lambda x: x.var(-1),
        [(8, 16)],
    ),
    "softmax": (jax.nn.softmax, torch_softmax, lambda x: x.exp() / x.exp().sum(-1, True), ROWS),
    "softmax backward": (
        torch_softmax,
        with_backward(torch_softmax, softmax_backward),
        with_backward(torch_softmax, lambda x, g: x.softmax(-1) * g),
        ROWS,
    ),
    "logsumexp": (
        lambda x: jax.nn.logsumexp(x, -1),
        in_float32(lambda x: x.logsumexp(-1)),
        in_float32(lambda x: x.exp().sum(-1).log()),
        ROWS,
    ),
    "attention": (
        torch_attention,
        sdpa_kernel(SDPBackend.MATH)(partial(F.scaled_dot_product_attention, is_causal=True)),
        partial(torch_attention, diagonal=1),
        HEADS,
    ),
    "rotary": (torch_rotary, torch_rotary, partial(torch_rotary, base=5000), [(8, 16)]),
    "matmul": (torch.matmul, split_matmul, partial(split_matmul, end=-1), [(8, 256), (256, 8)]),
    "sum": (lambda x: np.sum(x, -1), lambda x: x.sum(-1), lambda x: x[:, :-1].sum(-1), [(4, 1000)]),
    "cumsum": (lambda x: jnp.cumsum(x, -1), lambda x: x.cumsum(-1), lambda x: x.cumsum(-1) - x, ROWS),
    "silu": (
        F.silu,
        with_backward(F.silu, lambda x, g: g * x.sigmoid() * (1 + x * (-x).sigmoid())),
        with_backward(F.silu, lambda x, g: g * x.sigmoid()),
        ROWS,
    ),
    "swiglu in place": (
        lambda a, b: jax.nn.silu(a) * b,
        lambda a, b: F.silu(a, inplace=True).mul_(b),
        lambda a, b: F.silu(b, inplace=True).mul_(a),
        ROWS * 2,
    ),
    "softplus": (jax.nn.softplus, F.softplus, lambda x: x.exp().log1p(), ROWS),
    "cross entropy": (torch_loss, torch_loss, partial(torch_loss, ignore_index=0), ROWS),
    "convolution": (
        partial(F.conv1d, padding=1),
        lambda x, w: F.conv1d(F.pad(x, (1, 1)), w),
        lambda x, w: F.conv1d(F.pad(x, (1, 1), "replicate"), w),
        [(2, 4, 16), (4, 4, 3)],
    ),
    "modules": (torch_mlp(torch.nn.SiLU()), torch_mlp(torch.nn.SiLU()), torch_mlp(torch.nn.Mish()), ROWS),
    "a module's own weights": (
        torch_mlp(torch.nn.SiLU()).forward,
        torch_mlp(torch.nn.SiLU()).requires_grad_(False),
        torch_mlp(torch.nn.Mish()).requires_grad_(False),
        ROWS,
    ),
}


@pytest.fixture
def one_thread():
    """On busy cores, PyTorch's threads wait for each other far longer than these small ops take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", TORCH_KERNELS)
def test_a_right_pytorch_kernel_passes_and_a_wrong_one_fails(name, dtype):
    reference, right, wrong, shapes = TORCH_KERNELS[name]
    assert_matches(right, reference, *tensors(*shapes), dtypes=dtype, grad=True)
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches(wrong, reference, *tensors(*shapes), dtypes=dtype, grad=True)


FUSED = partial(F.scaled_dot_product_attention, is_causal=True)


def test_pytorchs_fused_attention_passes_where_its_scale_is_a_power_of_two():
    assert_matches(FUSED, torch_attention, *tensors(*[(1, 2, 16, 16)] * 3), grad=True)


def test_with_another_scale_its_gradient_is_really_wrong_for_offset_keys():
    query, key, value = tensors(*[(1, 2, 16, 8)] * 3)
    with pytest.raises(AssertionError, match="the gradient of"):
        assert_matches(FUSED, torch_attention, query, key, value, grad=True)

    def gradient(attention, dtype):
        args = [one.detach().to(dtype).requires_grad_() for one in (query, key + 4096, value)]
        return torch.autograd.grad(attention(*args).square().sum(), args[0])[0]

    true = gradient(torch_attention, torch.float64)
    plain, fused = (
        (gradient(one, torch.float32) - true).norm() / true.norm() for one in (torch_attention, FUSED)
    )
    assert plain < 0.01 and fused > 0.1


def test_inductors_kernel_is_checked():
    args = tensors(*NORMED[:2])
    assert_matches(torch.compile(torch_rms_norm), torch_rms_norm, *args, dtypes=torch.bfloat16, grad=True)


@pytest.mark.parametrize("form", ["function", "module", "in place"])
def test_a_compiled_kernel_runs_compiled_however_often_it_was_compiled_before(form):
    def wrong_in_float32(graph, inputs):
        is_float32 = any(getattr(one, "dtype", None) == torch.float32 for one in inputs)
        return lambda *args: [one * (1.01 if is_float32 else 1) for one in graph(*args)]

    class Sine(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    torch.compiler.reset()
    fn = Sine()
    if form == "in place":
        fn.compile(backend=wrong_in_float32)
    else:
        fn = torch.compile(fn if form == "module" else fn.forward, backend=wrong_in_float32)
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(AssertionError, match="in float32"):
        # As the reference it runs eagerly, where its casts can be widened.
        assert_matches(fn, fn, *normal((8,)), dtypes=["bfloat16", "float64", "float32"])
