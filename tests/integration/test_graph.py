"""The graph and its interpreter, on graphs of a few nodes: made by hand, and by each front end."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import lax

from opdiff.graph import (
    Branch,
    Function,
    Given,
    Graph,
    Op,
    Output,
    Place,
    Role,
    Scan,
    ShadowRun,
    Trace,
    While,
)
from opdiff.judge.apart import all_identical, norm_apart
from tests.explaining import normal
from tests.graphs import LIMITS, as_tensor, jax_graph, torch_graph

TINY = np.float32([1e-8, 2e-8])


def given(graph, value):
    return graph.add(Given("argument", Role.ARGUMENT, value=value), (), [value.dtype.name], Place())[0]


def applied(graph, function, *inputs, dtype="float32"):
    return graph.add(Function(function.__name__, function=function), inputs, [dtype], Place())[0]


def body_of(function, count, dtype="float32"):
    body = Graph()
    body.parameters = [body.add(Op("parameter"), (), ["float32"], Place())[0] for _ in range(count)]
    body.outputs = [Output(applied(body, function, *body.parameters, dtype=dtype))]
    return body


def finished(graph, *ends):
    graph.outputs = list(map(Output, ends))
    graph.mark_live()
    return graph


def cancelling():
    """(x + 1) - 1, and a node that no output reads."""
    graph = Graph()
    x, one = given(graph, TINY), given(graph, np.ones((), "f"))
    total = applied(graph, np.add, x, one)
    applied(graph, np.negative, x)
    return finished(graph, applied(graph, np.subtract, total, one))


def test_a_graph_runs_in_its_real_dtypes_and_in_float64():
    assert cancelling().run()[0].tolist() == [0, 0]
    np.testing.assert_allclose(cancelling().run(wide=True)[0], TINY, rtol=1e-7)


def test_a_node_can_get_another_value_or_function():
    graph = cancelling()
    assert graph.run(replace={graph.nodes[2]: np.float32([3, 4])})[0].tolist() == [2, 3]
    assert graph.run(replace={graph.nodes[4]: np.add})[0].tolist() == [2, 2]


def test_each_node_is_observed_and_knows_whether_it_is_live():
    seen = []
    cancelling().run(
        observe=lambda node, operands, _: seen.append((node.op.name, len(operands), node.is_live))
    )
    assert seen[2:] == [("add", 2, True), ("negative", 1, False), ("subtract", 2, True)]


def test_a_value_is_freed_after_its_last_use():
    graph, values, alive = Graph(), [], []
    at = given(graph, TINY)
    for _ in range(5):
        at = applied(graph, np.negative, at)

    def observe(node, operands, value):
        values.append(weakref.ref(value))
        alive.append(sum(one() is not None for one in values[1:]))

    finished(graph, at).run(observe=observe)
    assert max(alive) == 2


def test_a_shadow_has_the_error_of_its_value_and_names_its_maker():
    (value,) = ShadowRun().run(cancelling())
    assert (value.error, value.maker.op, value.history.narrowest.name) == (1, "subtract", "float32")


@pytest.mark.parametrize(("reverse", "expected"), [(False, 123), (True, 321)])
def test_a_scan_takes_its_rows_in_its_order(reverse, expected):
    graph, body = Graph(), body_of(lambda carry, row: carry * 10 + row, 2)
    scan = Scan("scan", bodies=[body], fixed=0, carried=1, length=3, reverse=reverse)
    operands = given(graph, np.zeros((), "f")), given(graph, np.float32([1, 2, 3]))
    assert finished(graph, *graph.add(scan, operands, ["float32"], Place())).run() == [expected]


def test_a_while_loop_ends_row_by_row():
    graph, bodies = Graph(), [body_of(lambda x: x * 2, 1), body_of(lambda x: x < 10, 1, "bool")]
    loop = While("while", bodies=bodies, fixed=0, carried=1, tested=0)
    ends = graph.add(loop, [given(graph, np.float32([1, 7]))], ["float32"], Place())
    assert finished(graph, *ends).run()[0].tolist() == [16, 14]


@pytest.mark.parametrize(("index", "expected"), [(0, -3), (1, 9)])
def test_a_branch_runs_one_body(index, expected):
    graph, branch = Graph(), Branch("cond", bodies=[body_of(np.negative, 1), body_of(np.square, 1)])
    operands = given(graph, np.array(index)), given(graph, np.array(3, "f"))
    assert finished(graph, *graph.add(branch, operands, ["float32"], Place())).run() == [expected]


# JAX.


def test_a_carry_that_only_a_later_round_needs_is_live():
    def fn(x):
        return lax.fori_loop(0, 3, lambda _, c: (c[1], jnp.sin(c[0]), jnp.cos(c[2])), (x, x, x))[0]

    assert {
        node.op.name: node.is_live for node in jax_graph(fn, TINY).walk() if node.op.name in ("sin", "cos")
    } == {"sin": True, "cos": False}


def test_a_trace_unrolls_loops_and_runs_again_with_a_change():
    graph = jax_graph(
        lambda x, ws: lax.scan(lambda h, w: (h * w, None), x, ws)[0], np.float32([1, 2]), np.float32([2, 3])
    )
    trace = Trace.of(graph, LIMITS)
    assert [node.op.name for node in trace.nodes[2:]] == ["[0]", "mul", "[1]", "mul"]
    assert dict(trace.rerun({2: np.array(5.0)}, range(6)))[5].tolist() == [15, 30]
    assert trace.run(wide=True)[0].tolist() == trace.wide_outputs[0].tolist() == [6, 12]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("length", [1, 300])
def test_float64_has_the_literals_and_tables_that_were_written(dtype, length):
    def fn(x):
        table = jnp.asarray(np.sqrt([2.0, 3.0]), x.dtype)
        return lax.fori_loop(0, length, lambda _, y: y * 0.999, x * table)

    graph, expected = jax_graph(fn, jnp.ones(2, dtype)), np.sqrt([2, 3]) * 0.999**length
    for result in (graph.run(wide=True)[0], ShadowRun().run(graph)[0].shadow):
        np.testing.assert_allclose(result, expected, rtol=1e-12)


def test_references_become_ordinary_values():
    def fn(x):
        held = jax.new_ref(x)
        lax.fori_loop(0, 2, lambda at, _: held.__setitem__(at, held[at] + 1), None)
        return held[...] - 1

    np.testing.assert_allclose(jax_graph(fn, TINY).run(wide=True)[0], TINY, rtol=1e-7)


def test_an_eager_function_is_taped_with_its_lines():
    def fn(x):
        kept = x[x > 0]
        return jax.nn.relu(kept) * 2 if kept.sum() > 1 else kept

    graph = jax_graph(fn, np.float32([-1, 2, 3]))
    assert graph.run()[0].tolist() == graph.program.outputs()[0].tolist() == [4, 6]
    assert graph.nodes[graph.ends[0]].place.line.endswith(f"test_graph.py:{fn.__code__.co_firstlineno + 2}")


# PyTorch.


def views_and_writes(x, w):
    cache = torch.zeros(3, *x.shape, dtype=x.dtype)
    for at in range(3):
        cache[at] = (x @ w.T).mul_(at + 1)
    alias = cache.view(-1)
    cache[1, :, ::2].add_(1)
    return alias.cumsum(0), cache.transpose(0, 2).flip(1), x.expand(2, -1, -1).as_strided((3, 3), (1, 2), 1)


def writes_to_an_argument(x, w):
    before = x * 2
    x[1:3].mul_(3)
    w.t_()
    return before, x, x @ w


def attention(x, w):
    q = F.layer_norm(F.linear(x, w), (16,))[None, None]
    return F.gelu(F.scaled_dot_product_attention(q, q, q, is_causal=True)).topk(3).values


def complex_views(x, w):
    z = torch.view_as_complex(x.float().view(8, 8, 2).clone())
    z.imag.mul_(2)
    return torch.view_as_real(z * z.conj()), z.conj().imag


def training_steps(x, w):
    w = w.clone().requires_grad_()
    optimiser = torch.optim.AdamW([w], foreach=True)
    for _ in range(2):
        optimiser.zero_grad()
        F.cross_entropy(x @ w, torch.arange(8)).backward()
        optimiser.step()
    return w.detach()


def autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.softmax(x.float() @ w.float() / 4, -1)


def inference(x, w):
    with torch.inference_mode():
        return F.dropout(F.linear(x, w), 0.0).contiguous()[x > 0]


PROGRAMS = [
    views_and_writes,
    writes_to_an_argument,
    attention,
    complex_views,
    training_steps,
    autocast,
    inference,
]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_pytorch_graph_gives_the_bits_of_its_call_every_time(program, dtype):
    graph = torch_graph(program, normal(8, 16).astype(dtype), normal(16, 16).astype(dtype))
    assert all_identical(graph.run(), graph.program.outputs()) and all_identical(graph.run(), graph.run())


@pytest.mark.parametrize(
    "program", [views_and_writes, writes_to_an_argument, attention, training_steps, inference]
)
def test_a_pytorch_graph_in_float64_gives_what_its_program_does_there(program):
    args = normal(8, 16), normal(16, 16)
    expected = jax.tree.leaves(program(*(as_tensor(one).double() for one in args)))
    graph = torch_graph(program, *args)
    for results in (graph.run(wide=True), [one.best for one in ShadowRun().run(graph)]):
        assert (
            max(norm_apart(ours, theirs.numpy()) for ours, theirs in zip(results, expected, strict=True))
            < 1e-13
        )


def test_a_pytorch_value_can_be_replaced_before_a_write():
    graph = torch_graph(lambda x: x.exp().add_(1)[1:], np.zeros(3, "f"))
    (exp,) = (node for node in graph.nodes if node.op.name == "exp")
    assert graph.run(replace={exp: np.float32([1, 2, 3])})[0].tolist() == [3, 4]
    assert exp.op.expectation().truth(np.zeros(1)).value == 1


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("sub", lambda xp, x: 3 - x),
        ("select_n", lambda xp, x: xp.where(x > 0, x, 2 * x)),
        ("reduce_sum", lambda xp, x: x.sum(-1)),
        ("transpose", lambda xp, x: x.T),
    ],
)
def test_an_op_of_both_frameworks_has_the_same_name_operands_and_axes(name, fn):
    def seen(graph):
        steps = []
        ShadowRun(steps.append).run(graph)
        (step,) = (one for one in steps if one.op.name == name)
        return [one.tolist() for one in step.reals], step.op.params.get("axes")

    x = normal(2, 3)
    assert seen(jax_graph(lambda x: fn(jnp, x), x)) == seen(torch_graph(lambda x: fn(torch, x), x))


def test_pytorch_s_draws_are_kept_and_its_items_are_the_real_ones():
    graph = torch_graph(lambda x: (x + torch.rand(2)) * (x + 1).sum().item(), TINY)
    assert all_identical(graph.run(), graph.program.outputs()) and graph.nodes[-1].op.plain == {"other": 2.0}
    assert norm_apart(graph.run(wide=True)[0], graph.run()[0]) < 1e-6
