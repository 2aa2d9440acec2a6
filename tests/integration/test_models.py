"""A user's model: its equations, its three verdicts, and its dump."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from opdiff.checks.kernel.equation import Kernel
from opdiff.checks.kernel.facts import Facts
from opdiff.examples import transformer
from opdiff.judge.question import Question

EXAMPLE = "model=opdiff.examples.transformer"
HEADER = """import jax, jax.numpy as jnp, numpy as np
from jax import lax
X = np.linspace(-2, 2, 24, dtype="f").reshape(4, 6)
def make():
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The body of `make`, whose first line is line 5 of the file."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(*lines):
        text = HEADER + "".join(f"    {line}\n" for line in lines)
        (tmp_path / "my net.py").write_text(text, "utf-8-sig", newline="\r\n")
        return "model=my net.py:make"

    return write


@pytest.mark.parametrize(
    ("fault", "verdict", "op"),
    [
        ("bad_kernel", "kernel", "fast_tanh"),
        ("one_pass_variance", "formula", "sub"),
        ("overflowing_softmax", "formula", "exp"),
    ],
)
def test_a_planted_fault_ranks_first_with_its_line(opdiff, fault, verdict, op):
    lines = Path(transformer.__file__).read_text().splitlines()
    line = 1 + next(at for at, text in enumerate(lines) if text.endswith(f"# fault: {fault}"))
    first, *others = (
        one for one in opdiff("mode=accuracy", f"{EXAMPLE}:{fault}").findings if one["known"] == "False"
    )
    assert (first["verdict"], first["op_name"], Path(first["source"]).name) == (
        verdict,
        op,
        f"transformer.py:{line}",
    )
    assert not others and float(first["share"]) > 0.8


def test_the_clean_block_and_its_gradient_have_no_finding(opdiff, model):
    gradient = model(
        "from opdiff.examples.transformer import clean",
        "f, args = clean()",
        "return jax.value_and_grad(lambda w, x: (f(w, x) ** 2).mean()), args",
    )
    run = opdiff("mode=accuracy", gradient)
    assert not run.findings and {row["status"] for row in run.rows} == {"exact", "close"}
    assert sorted(int(row["equation"]) for row in run.rows) == list(range(1, len(run.rows) + 1))
    assert "from float64" in run.out


def test_a_dump_replays_without_its_source_once_it_is_trusted(opdiff, model, tmp_path):
    choice = model(
        "def f(p, key):",
        "    x, sums = lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x * w), x.max())), X, p['w'])",
        "    x = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]",
        "    return lax.cond(sums[1] > 9, jnp.sin, jax.nn.relu, x) + jax.random.uniform(key, x.shape)",
        "return f, ({'w': np.full(200, 1.5, 'f')}, jax.random.key(0))",
    )
    recorded = opdiff("mode=jax-only", choice)
    assert "each of its 200 rounds, and judged op by op in 17" in recorded.out
    sources = {(row["op_name"], row["source"]) for row in recorded.rows}
    assert {("tanh", "my net.py:6"), ("div", "my net.py:7"), ("max", "my net.py:8")} <= sources
    assert "sin" not in {op for op, _ in sources}
    (tmp_path / "my net.py").unlink()
    opdiff("mode=replay").refused("trust_programs=true", "code")
    count = len(recorded.rows)
    assert [row["status"] for row in opdiff("mode=replay", "trust_programs=true").rows] == ["exact"] * count


def test_the_first_overflow_is_found_in_a_round_that_is_not_sampled(opdiff, model):
    (finding,) = opdiff(
        "mode=accuracy", model("return (lambda x: lax.fori_loop(0, 300, lambda _, x: x * 2, x)), (X,)")
    ).findings
    assert (finding["verdict"], finding["cause"], finding["op_name"]) == ("formula", "inf", "mul")
    assert finding["stack"].endswith("in round 126")


def test_a_masked_infinity_does_not_hide_the_overflow_that_matters(opdiff, model):
    choice = model(
        "def f(x):",
        "    entropy = jnp.where(x > 0, lax.log(lax.max(x, 0.0)), 0)",
        "    weights = lax.exp(x * 60)",
        "    return entropy, weights / weights.sum()",
        "return f, (X,)",
    )
    run = opdiff("mode=accuracy", choice)
    findings = [one for one in run.findings if one["verdict"] == "formula"]
    assert [(one["op_name"], one["source"]) for one in findings] == [("exp", "my net.py:7")]
    assert "log at my net.py:6 makes a NaN or infinity that reaches no output" in run.out


def test_an_output_that_is_mathematically_zero_is_no_finding(opdiff, model):
    run = opdiff(
        "mode=accuracy", model("return jax.grad(lambda b: (jax.nn.softmax(X / 3 + b) * X).sum()), (0.3,)")
    )
    assert not run.findings


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="JAX 0.10.2 has this defect")
def test_a_kernel_of_a_model_gets_a_script_and_a_remedy(opdiff, model):
    run = opdiff("mode=accuracy", model("return (lambda x: lax.exp2(x) / 2), (X * 50,)"), "investigate=60")
    (finding,) = (one for one in run.findings if one["verdict"] == "kernel")
    assert finding["reproduces"] == "True" and finding["remedy"].startswith("compute in float64")
    assert "lax.exp2(x0)" in (run.folder / "output/reports" / finding["repro"]).read_text()


def test_a_move_is_exact_beside_a_mask():
    kernel = Kernel(Facts("gather", 1, outputs=["float32"]), [np.array([[-1e9, 1, 2]])])
    assert kernel.judge([], [[np.float32([[-1e9, 7, 2]])]], Question()).faults[0].cause == "value"


@pytest.mark.parametrize(
    "expression",
    [
        "jax.random.split(jax.random.key(x.argmax()), 200_000).reshape(400, 500).T",
        "jnp.where(x > 0, (y := jax.new_ref(x)[...]) * 2, y)",
        "lax.select_n(jnp.arange(-1, 5), x[0], x[1], x[2])",
    ],
)
def test_moves_of_keys_of_references_and_out_of_range_have_no_finding(opdiff, model, expression):
    run = opdiff("mode=accuracy", model(f"return (lambda x: {expression}), (X,)"))
    assert run.rows and not run.findings and "are 0 from float64" in run.out


def test_what_cannot_be_exported_is_named(opdiff, model):
    choice = model(
        "return (lambda x: jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x) + 1), (X,)"
    )
    run = opdiff("baseline=jax", choice)
    assert {row["op_name"]: row["status"] for row in run.rows} == {
        "pure_callback": "unsupported",
        "add": "exact",
        "model": "unsupported",
    }
    assert "Not judged (1): pure_callback at my net.py:5" in run.out


def test_a_kernel_that_differs_between_two_runners_is_named(opdiff, model):
    run = opdiff(
        "baseline=jax",
        "baseline.path=constant",
        model("return (lambda x: lax.log(x) + 1), (np.full(9, 1e-40, 'f'),)"),
    )
    assert {row["op_name"]: row["verdict"] for row in run.rows}["log"].startswith("kernel")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import nowhere", ("my net.py:5", "No module named 'nowhere'")),
        ("return (lambda x: x @ x), (X,)", ("cannot be traced", "my net.py:5", "contracting dimensions")),
        ("return lax.exp", ("returned function", "(fn, args)")),
        ("return lax.exp, X", ("must be a tuple",)),
        ("raise SystemExit('no weights')", ("no weights",)),
        ("return (", ("cannot be imported", "SyntaxError")),
    ],
)
def test_a_broken_model_is_refused_with_its_own_error(opdiff, model, tmp_path, line, words):
    opdiff("mode=accuracy", model(line)).refused(*words)
    assert not (tmp_path / "output").exists()


def test_a_model_needs_a_mode_that_can_judge_it(opdiff):
    opdiff(f"{EXAMPLE}:clean").refused("baseline=jax")
    opdiff("mode=accuracy", "model=net.py").refused("file.py:function")
    opdiff("mode=accuracy", "model=net.py:make").refused("cannot be read")
    opdiff("mode=accuracy", f"{EXAMPLE}:clean", "limits.model_bytes=99").refused("limits.model_bytes")


def test_what_is_read_from_a_reference_is_judged_like_any_array(opdiff, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax, numpy as np\n"
        "def summed(x):\n"
        "    held = jax.new_ref(x)\n"
        "    first = held[...]\n"
        "    held[...] = first * 3\n"
        "    return first + held[...]\n"
        "def make():\n"
        "    return summed, (np.random.default_rng(0).standard_normal(64, 'f'),)\n"
    )
    run = opdiff("mode=accuracy", "model=net.py:make")
    assert not run.findings
    assert [row["all_close"] for row in run.rows if row["op_name"] in ("mul", "add")] == ["True"] * 2
