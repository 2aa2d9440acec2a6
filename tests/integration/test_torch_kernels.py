"""`assert_matches` takes PyTorch's functions, modules and tensors, on either side."""

import copy
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opdiff.testing import assert_matches

DTYPES = [torch.float32, torch.bfloat16]
Pair = namedtuple("Pair", "values indices")


@pytest.fixture(autouse=True)
def one_thread():
    """On busy cores, PyTorch's threads wait for each other far longer than these small ops take."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def linear():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(8, 4)


def torch_norm(x, eps=1e-5):
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps)


def jax_norm(x, eps=1e-5):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def numpy_norm(x):
    return x / np.sqrt((x * x).mean(-1)[:, None] + 1e-5)


def product(of_x=1.0, of_w=1.0):
    """`x * w`, with factors on its gradients. With None for one, it has no such gradient."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return of_x * g.float() * w.float(), of_w and of_w * g * x

    return Product.apply


class Scale(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.multiply, self.weight = multiply, nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.multiply(x, self.weight)


@pytest.mark.parametrize("convert", [torch.clone, np.asarray], ids=["tensor", "array"])
@pytest.mark.parametrize(
    ("fn", "reference"),
    [(torch_norm, torch_norm), (torch_norm, numpy_norm), (torch_norm, jax_norm), (jax_norm, torch_norm)],
)
def test_each_pairing_tells_right_from_wrong(fn, reference, convert):
    x = convert(normal(4, 8))
    assert_matches(fn, reference, x, dtypes=torch.bfloat16, grad=True)
    with pytest.raises(AssertionError, match="in float32, the result does not match"):
        assert_matches(lambda x: fn(x, 1e-6), reference, x)


def test_code_that_runs_anywhere_means_what_it_does_for_the_arguments():
    assert_matches(lambda x: x.var(-1), lambda x: np.var(x, -1, ddof=1), normal(4, 8))
    assert_matches(lambda x: torch.var(x, -1), lambda x: x.var(-1), normal(4, 8))
    assert_matches(lambda x: torch.var(x, -1, correction=0), lambda x: x.var(-1), normal(4, 8).numpy())


def test_an_error_in_one_framework_is_not_hidden_by_the_other():
    def assigning(x):
        x[0] = 1
        return x

    with pytest.raises(RuntimeError, match="dtype"):
        assert_matches(lambda x, w: x @ w, np.matmul, normal(4, 8), normal(8, 4).bfloat16())
    with pytest.raises(TypeError, match="immutable"):
        assert_matches(assigning, assigning, jnp.ones(4))
    with pytest.raises(ValueError, match=r"the reference raised .*'Tensor' .*nothing"):
        assert_matches(torch.sin, lambda x: x.nothing, normal(4))


def test_a_failure_is_worded_for_pytorch():
    with pytest.raises(AssertionError, match=r"(?s)write the reference in PyTorch.*dtypes=torch.float32\.$"):
        assert_matches(lambda x: x.sin().bfloat16(), np.sin, normal(8), dtypes="float32")
    assert_matches(lambda x: x.sin().bfloat16(), lambda x: x.sin().bfloat16(), normal(8))


def test_a_float64_tensor_stays_float64():
    with pytest.raises(AssertionError, match="in float64"):
        assert_matches(lambda x: x.float().sin().double(), torch.sin, normal(8).double())


def test_a_reference_with_casts_and_float32_tensors_is_float64():
    scratch = torch.zeros(8)

    def reference(x):
        total = torch.zeros(8, dtype=torch.float32)
        total += x.float().to(torch.float32).type(torch.FloatTensor).sin() * (torch.arange(1, 9) / 7)
        scratch.copy_(total)
        return scratch.type_as(x)

    steps = torch.arange(1, 9, dtype=torch.float64) / 7
    assert_matches(lambda x: x.sin() * steps, reference, normal(8).double(), grad=True)
    assert torch.get_default_dtype() == torch.float32


def test_the_backward_pass_of_a_reference_is_float64_too():
    assert_matches(torch.mul, product(), normal(8), normal(8), dtypes=torch.float64, grad=True)


@pytest.mark.parametrize("reference", [torch.mul, np.multiply, torch.no_grad()(lambda x, w: x * w)])
def test_a_wrong_backward_fails(reference):
    assert_matches(product(), reference, normal(8), normal(8), grad=True)
    with pytest.raises(AssertionError, match=r"the gradient of args\[1\] does not match"):
        assert_matches(product(of_w=1.01), reference, normal(8), normal(8), grad=True)


def test_a_custom_op_with_a_wrong_backward_fails():
    @torch.library.custom_op("opdiff_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_autograd(lambda ctx, g: g)
    assert_matches(twice, lambda x: x + x, normal(8))
    with pytest.raises(AssertionError, match=r"the gradient of args\[0\]"):
        assert_matches(twice, lambda x: x + x, normal(8).numpy(), grad=True)


def test_requires_grad_chooses_the_gradients():
    x, w = normal(8), normal(8)
    assert_matches(product(of_w=None), torch.mul, x.clone().requires_grad_(), w, grad=True)
    with pytest.raises(AssertionError, match=r"the gradient of args\[1\]"), torch.no_grad():
        assert_matches(product(of_w=None), torch.mul, x, w, grad=True)
    with pytest.raises(AssertionError, match=r"the gradient of args\[0\]"):
        assert_matches(product(of_x=2), torch.mul, x, nn.Parameter(w), grad=True)
    with pytest.raises(AssertionError, match=r"the gradient of args\[0\]"):
        assert_matches(lambda x: x.detach().sin(), torch.sin, x, grad=True)


def test_a_kernel_may_write_to_its_arguments():
    def fn(x, count):
        return x.mul_(count.add_(1))

    x, count = normal(8).double().requires_grad_(), torch.arange(8)
    assert_matches(fn, fn, x, count, grad=True)
    assert torch.equal(x, normal(8).double()) and x.grad is None
    assert torch.equal(count, torch.arange(8))


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:, ::2], lambda x: x[1:, 2:]])
def test_a_kernel_gets_the_strides_of_its_arguments(view):
    def ignoring_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).sin()

    assert_matches(ignoring_strides, np.sin, view(normal(4, 8)).contiguous())
    assert_matches(torch.sin, torch.sin, view(normal(4, 8)), dtypes=DTYPES, grad=True)
    with pytest.raises(AssertionError, match="on the example"):
        assert_matches(ignoring_strides, np.sin, view(normal(4, 8)), dtypes=torch.bfloat16)


def test_expanded_and_scalar_tensors_vary():
    assert_matches(torch.mul, torch.mul, normal(8).expand(4, 8), torch.tensor(0.5), dtypes=DTYPES, grad=True)


def test_a_kernel_runs_on_the_device_of_its_arguments():
    from opdiff.graph.torch.kernel import TorchCall

    tree = jax.tree.structure(((0, 0), {}))
    call = TorchCall(lambda x, y: x.is_meta and y.is_meta, tree, [torch.ones(2, device="meta"), np.ones(2)])
    assert call.result([np.ones(2), np.ones(2)])


def test_modules_are_cast_and_stay_as_they_were():
    module = nn.Sequential(linear(), nn.BatchNorm1d(4))
    before = copy.deepcopy(module.state_dict())
    assert_matches(module, module, normal(16, 8), dtypes=torch.float64)
    assert_matches(module[0], module[0], normal(4, 8), dtypes=[*DTYPES, "float64"], grad=True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(one.grad is None for one in module.parameters())


def test_a_layer_that_is_used_twice_keeps_its_weights():
    layer = Scale(torch.mul)
    module, weight = nn.Sequential(layer, layer), layer.weight
    assert_matches(module, module, normal(8), dtypes=torch.bfloat16, grad=True)
    assert layer.weight is weight


def test_a_norm_without_an_epsilon_keeps_that_of_the_kernels_dtype():
    assert_matches(nn.RMSNorm(8), nn.RMSNorm(8), normal(4, 8), dtypes=[*DTYPES, torch.float64])
    with pytest.raises(AssertionError, match="does not match"):
        assert_matches(lambda x: torch_norm(x, 0), nn.RMSNorm(8), normal(4, 8))


def test_arguments_of_one_framework_suit_a_function_of_the_other():
    def loss(x, labels):
        return -jax.nn.log_softmax(jnp.asarray(x))[jnp.arange(4), labels].mean()

    assert_matches(loss, F.cross_entropy, jnp.asarray(normal(4, 8).numpy()), jnp.arange(4))
    for fn in (loss, lambda *args: loss(*args)):
        assert_matches(fn, F.cross_entropy, normal(4, 8).requires_grad_(), torch.arange(4))


def test_the_weights_that_two_modules_share_vary_and_have_gradients():
    assert_matches(Scale(product()), Scale(torch.mul), normal(8), dtypes=DTYPES, grad=True)
    with pytest.raises(AssertionError, match=r"the gradient of fn\.weight"):
        assert_matches(Scale(product(of_w=1.01)), Scale(torch.mul), normal(8), grad=True)
    with pytest.raises(AssertionError, match="the result does not match"):
        assert_matches(Scale(torch.div), Scale(torch.mul), normal(8))


def test_a_weight_s_gradient_is_checked_under_another_name_or_refused():
    with pytest.raises(AssertionError, match=r"the gradient of fn\.weight"):
        assert_matches(Scale(product(of_w=1.01)), nn.Sequential(Scale(torch.mul)), normal(8), grad=True)
    assert_matches(Scale(product()), nn.Sequential(Scale(torch.mul)), normal(8), grad=True)
    with pytest.raises(ValueError, match=r"cannot check the gradient of fn\.weight"):
        assert_matches(Scale(product(of_w=1.01)), lambda x: x * 1, normal(8), grad=True)
    assert_matches(Scale(torch.mul).requires_grad_(False), lambda x: x * 1, normal(8), grad=True)


def test_modules_with_other_weights_fail():
    other = linear()
    other.bias.data += 0.01
    with pytest.raises(AssertionError, match="on the example"):
        assert_matches(linear(), other, normal(4, 8))


def test_results_may_be_trees():
    x = normal(4, 8)
    assert_matches(lambda x: x.max(-1), lambda x: (np.max(x, -1), np.argmax(x, -1)), x)
    assert_matches(lambda x: Pair(*x.max(-1)), lambda x: x.max(-1), x, grad=True)
    with pytest.raises(AssertionError, match=r"the result\['b'\]\.indices does not match"):
        assert_matches(
            lambda x: {"b": Pair(x, x.argmin(-1)), "a": F.silu(x)},
            lambda x: {"a": x * x.sigmoid(), "b": (x, x.argmax(-1))},
            x,
        )
    with pytest.raises(AssertionError, match="different trees"):
        assert_matches(lambda x: Pair(x, x), lambda x: namedtuple("Other", "indices values")(x, x), x)


def test_a_complex_result_has_the_same_gradient_in_both_frameworks():
    assert_matches(torch.fft.rfft, jnp.fft.rfft, normal(8), grad=True)
    assert_matches(jnp.fft.rfft, torch.fft.rfft, normal(8), grad=True)
