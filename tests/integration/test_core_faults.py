"""Faults that come from how a program is traced, widened and run again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec as P

import opdiff
from tests.explaining import at, in_torch, normal, places, rows

X, A, B = normal(8, 16), normal(16, 16) / 4, normal(16, 16, seed=1) / 4
HALF = tuple(map(jnp.bfloat16, (X, A, B)))


def test_bfloat16_does_not_hide_the_form_of_gelu():
    args = [jnp.bfloat16(normal(8, 8, seed=n)) for n in range(3)]
    assert rows(
        lambda x, a, b: jax.nn.gelu(x @ a) @ b,
        *args,
        baseline=(lambda x, a, b: F.gelu(x @ a) @ b, in_torch(*args)),
    )


def test_a_kernel_does_not_hide_the_mistake_after_it():
    def kernel(x, out):
        out[...] = jnp.tanh(x[...])

    def port(x, a, b):
        h = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x @ a)
        return (h * 1.04) @ b  # here

    assert places(rows(port, *HALF, baseline=(lambda x, a, b: jnp.tanh(x @ a) @ b, HALF))) == [at(port)]


def test_a_right_bfloat16_attention_is_quiet():
    def rotate(xp, x, cos, sin):
        return xp.concatenate([x[..., :4] * cos - x[..., 4:] * sin, x[..., 4:] * cos + x[..., :4] * sin], -1)

    def port(x, *ws):
        q, k, v = ((x @ w).reshape(2, 6, 2, 8) for w in ws)
        angle = jnp.arange(6)[:, None, None] * 100.0 ** (-jnp.arange(4) / 4)
        q, k = (
            rotate(jnp, t, jnp.cos(angle).astype(x.dtype), jnp.sin(angle).astype(x.dtype)) for t in (q, k)
        )
        scores = jnp.where(
            jnp.tril(jnp.ones((6, 6), bool)), jnp.einsum("bqhd,bkhd->bhqk", q, k) * 8**-0.5, -1e30
        )
        return jax.nn.gelu(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), approximate=False)

    def original(x, *ws):
        q, k, v = ((x @ w).reshape(2, 6, 2, 8) for w in ws)
        angle = torch.arange(6)[:, None, None] * 100.0 ** (-torch.arange(4) / 4)
        q, k = (rotate(torch, t, angle.cos(), angle.sin()) for t in (q, k))
        return F.gelu(
            F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True).transpose(
                1, 2
            )
        )

    rng = np.random.default_rng(0)
    args = [jnp.bfloat16(rng.standard_normal(shape) / 2) for shape in ((2, 6, 16), *[(16, 16)] * 3)]
    assert not rows(port, *args, baseline=(original, in_torch(*args)))


@pytest.mark.parametrize("is_right", [True, False])
def test_a_port_is_followed_into_shard_map(is_right):
    def local(a, b, x):
        h = jax.nn.gelu(x @ a, approximate=False) @ b
        return (jax.lax.psum if is_right else jax.lax.pmean)(h, "m")  # here

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("m",))
    port = jax.shard_map(local, mesh=mesh, in_specs=(P(None, "m"), P("m"), P()), out_specs=P())
    found = rows(port, A, B, X, baseline=(lambda a, b, x: F.gelu(x @ a) @ b, in_torch(A, B, X)))
    assert places(found) == ([] if is_right else [at(local)])


def test_a_port_that_only_runs_eagerly_is_compared():
    def port(x):
        side = int(jnp.sqrt(len(x)))
        return jax.nn.gelu(x.reshape(side, side))  # here

    assert places(rows(port, X[0], baseline=(lambda x: F.gelu(x.view(4, 4)), in_torch(X[0])))) == [at(port)]


def test_every_layer_of_a_scan_is_checked():
    def layer(h, weights):
        z = h @ weights[1] + weights[0]
        mean = z.mean(-1, keepdims=True)
        variance = (z * z).mean(-1, keepdims=True) - mean * mean  # here
        return h + 0.3 * (z - mean) * jax.lax.rsqrt(variance + 1e-5), None

    layers = np.float32(np.arange(32) == 20) * 1000, normal(32, 64, 64) / 8
    assert places(rows(lambda layers, x: jax.lax.scan(layer, x, layers)[0], layers, normal(8, 64)))[:1] == [
        at(layer)
    ]


def test_a_choice_that_rounding_changed_is_seen():
    """Many tokens go to other experts, and the output is 0.49 from float64."""

    def experts(x, router, weights):
        gates, chosen = jax.lax.top_k(x @ router, 2)  # here
        return jnp.einsum("tk,tkd->td", jax.nn.softmax(gates), jnp.einsum("ti,tkid->tkd", x, weights[chosen]))

    args = map(jnp.bfloat16, (normal(256, 32), normal(32, 64) / 120 + 0.5, normal(64, 32, 32) / 6))
    assert places(rows(experts, *args))[:1] == [at(experts)]


def test_a_table_rounded_while_tracing_is_not_exact():
    """Late positions turn by whole radians."""

    def rotate(q, positions):
        rates = jnp.asarray(np.float32(10000.0 ** -(np.arange(16) / 16)), jnp.bfloat16)
        return q * jnp.cos(positions.astype(jnp.float32)[:, None] * rates)

    assert rows(rotate, X, np.arange(4000, 4008, dtype=np.int32))


def test_digits_lost_in_float64_are_seen():
    with jax.enable_x64():
        assert rows(lambda x: (jnp.exp(x) - 1) / x, jnp.full(8, 1e-17))


@pytest.mark.parametrize(
    "wrap",
    [lambda f: jax.lax.composite(f, "my.op"), jax.custom_batching.sequential_vmap],
    ids=["composite", "custom_vmap"],
)
def test_any_call_is_opened(wrap):
    def cancel(x):
        return 1 - jnp.cos(x)  # here

    found = rows(wrap(cancel), np.linspace(1e-4, 1e-3, 9, dtype=np.float32))
    assert [(place, row["verdict"]) for place, row in zip(places(found), found, strict=True)] == [
        (at(cancel), "formula")
    ]


def test_memory_that_a_kernel_never_wrote_is_not_a_fault_of_jax():
    def kernel(a, b, out):
        out[...] += a[...] @ b[...]  # here

    blocks = [pl.BlockSpec((8, 8), lambda i: (0, i)), pl.BlockSpec((8, 8), lambda i: (i, 0))]
    out, shape = pl.BlockSpec((8, 8), lambda i: (0, 0)), jax.ShapeDtypeStruct((8, 8), X.dtype)
    found = rows(
        pl.pallas_call(kernel, grid=(2,), in_specs=blocks, out_specs=out, out_shape=shape, interpret=True),
        X,
        A[:, :8],
    )
    assert places(found) == [at(kernel)] and found[0]["blame"] != "subject"


# Others of the same kinds.


def on_host(x):
    return jax.pure_callback(lambda y: np.tanh(y).astype(y.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1.03, 1), (1, 1.03)])
def test_a_callback_loosens_only_its_own_step(before, after):
    def port(x, a, b):
        h = jnp.sin(x @ a) * before  # before
        h = on_host(h)
        return (h * after) @ b  # after

    table = opdiff.explain(port, *HALF, baseline=(lambda x, a, b: (x @ a).sin().tanh() @ b, in_torch(*HALF)))
    wrong = [at(port, name) for name, scale in (("before", before), ("after", after)) if scale != 1]
    assert places(table.to_pylist()) == wrong and b"agree in float64" not in table.schema.metadata[b"notes"]


@pytest.mark.parametrize("is_tanh", [True, False])
@pytest.mark.parametrize("is_eager", [True, False])
def test_a_dtype_that_the_code_names_hides_no_mistake(is_tanh, is_eager):
    def port(x, a):
        scale = 23**-0.5 if not is_eager or x.sum() < 1e9 else 0
        h = x.astype(jnp.bfloat16) @ a.astype(jnp.bfloat16) * scale * 9
        return jax.nn.gelu(h, approximate=is_tanh)  # here

    def original(x, a):
        return F.gelu(x.bfloat16() @ a.bfloat16() * 23**-0.5 * 9)

    assert places(rows(port, X, A, baseline=(original, in_torch(X, A)))) == [at(port)] * is_tanh


def test_a_number_that_both_sides_round_on_purpose_is_no_mistake():
    def original(x):
        return x * torch.tensor(24**0.5, dtype=x.dtype)

    baseline = original, (in_torch(HALF[0])[0].bfloat16(),)
    assert not rows(lambda x: x * jnp.asarray(24**0.5, x.dtype), HALF[0], baseline=baseline)


def test_an_eager_port_may_take_numbers_out_of_jax():
    def port(x):
        return float((x[x > 0] / (float(jnp.abs(x).sum()) + 1)).sum())

    def original(x):
        return (x[x > 0] / (x.abs().sum().item() + 1)).sum()

    assert not rows(port, X, baseline=(original, in_torch(X)))


def test_what_an_eager_model_takes_out_of_jax_is_checked_or_said():
    def branching(x):
        return x if (x[0] + 1) > 1 else -x  # here

    assert places(rows(branching, np.float32([1e-9, 3]))) == [at(branching)]
    assert not rows(branching, np.float32([0.3, 3]))
    for fn in (lambda x: x / float(jnp.sin(x).sum()), lambda x: x * jnp.asarray(1 - np.cos(np.asarray(x)))):
        assert [one["verdict"] for one in rows(fn, X)] == ["unchecked"]


@pytest.mark.parametrize("is_right", [True, False])
def test_unwritten_memory_is_found_where_it_makes_no_nan(is_right):
    def kernel(x, out):
        before = jnp.zeros_like(x[...]) if is_right else out[...]
        out[...] = jnp.where(jnp.where(before > 0, x[...], 0) > 1, -jnp.inf, x[...])  # here

    block, shape = pl.BlockSpec((4, 16), lambda i: (i, 0)), jax.ShapeDtypeStruct(X.shape, X.dtype)
    call = pl.pallas_call(kernel, shape, grid=(2,), in_specs=[block], out_specs=block, interpret=True)
    assert places(rows(call, X)) == ([] if is_right else [at(kernel)])


def converged(a):
    def step(state):
        count, x, _ = state
        return count + 1, (new := jnp.cos(x) * a), jnp.abs(new - x).max()

    return jax.lax.while_loop(lambda state: state[2] > 1e-6, step, (0, a, 1.0))[:2]


RIGHT = {
    "the count of a loop that converges": (converged, np.linspace(0.5, 1, 8, dtype="f")),
    "near ties in a ranking": (lambda x, a: jax.lax.top_k(x @ a, 5), *HALF[:2]),
    "a scatter that applies a function": (lambda x: x.at[np.arange(2)].apply(jnp.sin), X),
    "a residual in float64": (
        lambda a, b: a @ jnp.linalg.solve(a, b) - b,
        A / np.float64(3),
        B / np.float64(3),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_is_quiet(name):
    with jax.enable_x64("float64" in name):
        assert not rows(*RIGHT[name])
