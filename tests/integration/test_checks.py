"""Each check of a model on graphs of a few nodes, from both front ends where that is possible."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl

from opdiff.checks import model
from opdiff.checks.choices import changed_choices
from opdiff.checks.derivatives import derivative_results
from opdiff.checks.fusion import fusion_of
from opdiff.checks.inputs import bad_inputs
from opdiff.checks.nudges import lost_float64_digits, rounded_tables
from opdiff.checks.port.compare import compare
from opdiff.checks.preview import Preview
from opdiff.checks.run import Run
from opdiff.checks.shares import effect_of, shares_of
from opdiff.checks.unwritten import unwritten_memory
from opdiff.checks.updates import lost_updates
from opdiff.graph import Trace
from opdiff.judge.apart import norm_apart
from opdiff.settings import Tolerance
from tests.explaining import normal, rows
from tests.graphs import LIMITS, jax_graph, torch_graph
from tests.runs import ROOT

SMALL = np.linspace(1e-4, 1e-3, 9, dtype=np.float32)


@pytest.fixture(params=["jax", "torch"])
def graph_of(request):
    """The program takes the framework's module first."""
    xp, front_end = (jnp, jax_graph) if request.param == "jax" else (torch, torch_graph)

    def trace(fn, *args):
        with jax.enable_x64(any(one.dtype in (np.float64, np.complex128) for one in args)):
            return front_end(lambda *arrays: fn(xp, *arrays), *args)

    return trace


def said(results):
    return [(one.maker.op, one.fault.reason) for one in results if one.fault]


def faulty_steps(graph):
    kept = []
    model.examine(graph, kept.append)
    return [
        (one.step.op.name, one.step.faults[0].reason, round(one.share)) for one in kept if one.step.faults
    ]


def test_a_step_that_multiplies_an_error_or_overflows_has_a_fault(graph_of):
    assert faulty_steps(graph_of(lambda xp, x: 1 - xp.cos(x), SMALL)) == [("sub", "amplifies", 1)]
    assert faulty_steps(graph_of(lambda xp, x: xp.exp(x), SMALL * 1e6)) == [("exp", "stops being finite", 1)]
    assert not faulty_steps(graph_of(lambda xp, x: 2 * xp.sin(x / 2) ** 2, SMALL))


def test_a_share_is_what_goes_away_when_the_line_is_right(graph_of):
    def fn(xp, x):
        lost = 1 - xp.cos(x)
        return lost * 3

    run = Run.of(graph_of(fn, SMALL))
    lines = dict.fromkeys(node.place.line for node in run.graph.nodes if node.inputs)
    assert effect_of(run, next(iter(lines))).share > 0.99 and len(lines) == 2
    assert shares_of([3, 1]) == [0.75, 0.25] and shares_of([np.inf, 1]) == [1, 0]


def test_a_swallowed_update_is_found(graph_of):
    def found(rate):
        weights = (1 + normal(64) / 10).astype(jnp.bfloat16)
        return said(
            lost_updates(
                Run.of(graph_of(lambda xp, w, g: w - rate * g, weights, normal(64).astype(jnp.bfloat16)))
            )
        )

    assert found(1e-4) == [("sub", "lost update")] and not found(1.0)


def test_a_nan_in_an_argument_is_found_if_it_reaches_an_output(graph_of):
    x = np.float32([1, np.nan, 2])
    ((at, fault, share),) = bad_inputs(graph_of(lambda xp, x: x * 2, x))
    assert (at, fault.facts["reached"], share) == (0, 1, 1) and not bad_inputs(
        graph_of(lambda xp, x: x[::2] * 2, x)
    )


def test_a_changed_choice_is_a_finding_or_a_note_by_what_it_costs(graph_of):
    def run_with(jump):
        return Run.of(graph_of(lambda xp, x: xp.where(x + 1 > 1, 1 + jump + x, 1 + x), SMALL / 1e5))

    costly, harmless = run_with(1.0), run_with(1e-6)
    assert said(changed_choices(costly)) == [("gt", "other choice")]
    assert costly.in_float64.outputs[0].error == pytest.approx(0.5)
    assert not said(changed_choices(harmless)) and "changes the choices of gt" in harmless.notes[0]


def test_the_slope_of_either_side_of_a_kink_is_right():
    run = Run.of(jax_graph(jax.grad(lambda x: jax.nn.relu(x + 1 - 1).sum()), np.float32([1e-9, 1, 2])))
    assert not said(changed_choices(run)) and "changes the choices" in run.notes[0]


def test_a_sentinel_equals_its_literal():
    assert not rows(lambda x: jnp.where(x == 0.1, 5.0, x), np.float32([0.1, 0.2, 0.3]))


def test_a_loop_that_only_ends_by_rounding_is_unchecked():
    graph = jax_graph(
        lambda x: lax.while_loop(lambda y: y + 1 != y, lambda y: y + 1, x), np.float32(2**24 - 3)
    )
    (result,) = changed_choices(Run.of(graph))
    assert result.is_unchecked and "does not end" in result.note


def test_digits_lost_in_float64_are_found_at_their_line(graph_of):
    def found(fn, x):
        return said(lost_float64_digits(Run.of(graph_of(fn, x))))

    x = normal(16).astype(float) / 3
    assert found(lambda xp, x: (xp.exp(x) - 1) / x, x * 1e-12) == [("sub", "loses float64")]
    assert found(lambda xp, x: (xp.exp(x) - 1) / x, x * (1e-12 + 1e-13j)) == [("sub", "loses float64")]
    assert not found(lambda xp, x: xp.expm1(x) / x, x * 1e-12)
    assert not found(lambda xp, x: (x - x.mean()).sum(), x)
    assert not found(lambda xp, x: xp.floor(x * 2), np.arange(8.0))


def test_only_a_table_that_was_rounded_while_tracing_is_moved():
    rates = 10000.0 ** -(np.arange(16) / 16)
    weights = jnp.bfloat16(rates)

    def found(table, position):
        graph = jax_graph(lambda at: jnp.cos(at * table().astype("f")), np.float32(position))
        return [reason for _, reason in said(rounded_tables(Run.of(graph)))]

    assert found(lambda: jnp.asarray(rates, jnp.bfloat16), 4000) == ["rounded table"]
    assert not found(lambda: jnp.asarray(rates, jnp.bfloat16), 1) and not found(lambda: weights, 4000)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("written", "named"), [(2, []), (1, [("pallas_call", "unwritten")])])
def test_memory_that_a_kernel_leaves_unwritten_is_found(dtype, written, named):
    def kernel(x, out):
        out[:written] = x[:written]

    x = np.ones((2, 4), dtype)
    call = pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, dtype), interpret=True)
    assert said(unwritten_memory(Run.of(jax_graph(call, x)))) == named


@pytest.mark.parametrize(("axis", "is_right"), [(1, True), (0, False)])
def test_a_kernel_may_compute_on_padding_that_it_drops(axis, is_right):
    def kernel(x, out):
        out[...] = x[...] - x[...].sum(axis, keepdims=True)

    block, x = pl.BlockSpec((4, 8), lambda at: (at, 0)), normal(6, 8)
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    found = rows(
        pl.pallas_call(kernel, shape, grid=(2,), in_specs=[block], out_specs=block, interpret=True), x
    )
    assert [(one["op_name"], one["blame"]) for one in found] == (
        [] if is_right else [("reduce_sum", "neither")]
    )


@pytest.mark.parametrize("guilty", [20, 127, 300, 777])
def test_the_one_bad_round_of_a_loop_is_found_wherever_it_is(guilty):
    def step(total, x):
        return total, 1 - jnp.cos(x)

    xs = np.ones((128 if guilty < 128 else 1000, 4), "f") / 3
    xs[guilty] = 1e-3
    (finding,) = rows(lambda xs: lax.scan(step, 0.0, xs)[1] / xs**2, xs)
    assert finding["op_name"] == "sub" and finding["stack"].endswith(f"in round {guilty}")


def test_a_wrong_derivative_rule_is_found():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvps(lambda t, _, x: t * x)
    assert [reason for _, reason in said(derivative_results(Run.of(jax_graph(square, normal(4)))))] == [
        "wrong rule"
    ]
    (result,) = derivative_results(Run.of(torch_graph(torch.no_grad()(torch.sin), normal(4))))
    assert result.is_unchecked


def test_a_compiled_result_is_held_to_the_op_by_op_one():
    run = Run.of(jax_graph(lambda x: jnp.sin(x) * 2, normal(8)))
    (right,) = run.graph.program.outputs()
    assert fusion_of(run, [right], Tolerance()) is None
    assert fusion_of(run, [right * np.float32(1.01)], Tolerance()).share > 0.99


def test_a_preview_cuts_only_the_lines_that_it_is_given():
    def fn(x, w):
        exact = jnp.dot(x, w, precision="highest")
        return exact @ w

    preview = Preview(jax_graph(fn, normal(4, 16), normal(16, 16)), "tpu", Tolerance())
    assert (len(preview.lines), preview.uncut) == (1, 1) and preview.fewest_to_keep() == list(preview.lines)
    assert 1e-4 < norm_apart(preview.outputs(preview.lines)[0], preview.plain[0]) < 1e-2


def test_either_framework_can_be_the_port(graph_of):
    def mistakes(scale):
        port = Trace.of(graph_of(lambda xp, x: xp.tanh(xp.exp(x) * scale) + x, normal(8)), LIMITS)
        original = Trace.of(jax_graph(lambda x: jnp.tanh(jnp.exp(x) * 0.3) + x, normal(8)), LIMITS)
        with np.errstate(all="ignore"):
            return [port.nodes[one.ours].op.name for one in compare(port, original).mistakes]

    assert mistakes(0.3) == [] and mistakes(0.4) == ["mul"]


def test_the_check_that_the_manual_shows_runs_on_both_frameworks(graph_of, monkeypatch):
    page, names = (ROOT / "docs/architecture.md").read_text(), {}
    exec(page.split("### Adding a check")[1].split("```python")[1].split("```")[0], names)
    monkeypatch.setattr(model, "CHECKS", (names["tiny_logarithms"],))
    assert [one.maker.op for one in model.examine(graph_of(lambda xp, x: xp.log(x), SMALL * 1e-30))[1]] == [
        "log"
    ]
    assert [one["detail"] for one in rows(jnp.log, SMALL * 1e-30)] == ["it takes a tiny number"]
