"""The command line on faults of a whole run: their scripts, their dumps and their known entries."""

import linecache
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opdiff import explain
from opdiff.checks.kernel.equation import Kernel
from opdiff.checks.kernel.facts import Facts
from opdiff.judge import Question
from tests.models import reported

GRAD = "transforms=grad"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(reported.__file__, tmp_path / "it's torch.py")
    return lambda name: f'model="it\'s torch.py:{name}"'


def run_script(run, finding):
    code = "import runpy, sys; sys.modules.update(opdiff=None, torch=None); runpy.run_path(sys.argv[1])"
    path = run.folder / "output/reports" / finding["repro"]
    return subprocess.run(
        [sys.executable, "-c", code, path], cwd="/", capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("name", "verdict", "blame", "function", "said"),
    [
        ("tempered_policy", "fusion", "", "jax.nn.softmax", "compiler_options="),
        ("mixture", "derivative", "subject", "jax.scipy.special.logsumexp", "weights[1]"),
        ("own_rule", "derivative", "neither", "", "swish"),
        ("bad_batch", "input", "neither", "", "batch.target[2]"),
        ("in_a_library", "formula", "subject", "jax.numpy.linalg.norm", "which is at fault"),
        ("stalled", "formula", "neither", "", "100% of the elements"),
        ("sharded", "formula", "neither", "", "100% of the outputs' error"),
    ],
)
def test_each_has_one_finding_with_a_script(opdiff, model, name, verdict, blame, function, said):
    if verdict == "fusion" and jax.__version__ != "0.10.2":
        pytest.skip("JAX 0.10.2 has this defect")
    run = opdiff("mode=accuracy", model(name), GRAD, "investigate=60")
    finding, *others = run.findings
    # With a NaN in the loss, its derivative cannot be checked.
    assert [one["verdict"] for one in others] == (["unchecked"] if verdict == "input" else [])
    assert (finding["verdict"], finding["blame"], finding["function"]) == (verdict, blame, function)
    line = linecache.getline(reported.__file__, int(finding["source"].rpartition(":")[2]))
    assert ("batch" if verdict == "input" else "# culprit") in line and said in run.out
    ended = run_script(run, finding)
    assert finding["reproduces"] == "True" and ended.returncode == 1 and "Traceback" not in ended.stderr


def test_a_script_passes_once_the_model_is_mended(opdiff, model, tmp_path):
    run = opdiff("mode=accuracy", model("own_rule"), GRAD, "investigate=60")
    path, wrong = tmp_path / "it's torch.py", "(g * jax.nn.sigmoid(x),)"
    path.write_text(path.read_text().replace(wrong, "jax.vjp(jax.nn.silu, x)[1](g)"))
    assert run_script(run, run.findings[0]).returncode == 0


def test_a_sum_that_no_output_uses_is_no_finding(opdiff, model):
    assert opdiff("mode=accuracy", model("dead_sum"), "fail_on=diff").code == 0


def test_a_rule_that_is_wrong_on_purpose_can_be_accepted(opdiff, model, tmp_path):
    gate = "mode=accuracy", model("own_rule"), "fail_on=diff"
    assert opdiff(*gate).code == 0
    assert opdiff(*gate, GRAD, "accept=known.yaml").code == 1
    assert opdiff(*gate, GRAD, "known=known.yaml").code == 0
    assert opdiff(*gate, "known=known.yaml").code == 0
    path = tmp_path / "it's torch.py"
    path.write_text(path.read_text().replace("(g * jax.nn.sigmoid(x),)", "jax.vjp(jax.nn.silu, x)[1](g)"))
    assert "stale" in opdiff(*gate, GRAD, "known=known.yaml").out


def test_a_derivative_that_cannot_be_checked_fails_the_gate(opdiff, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    loop = "jax.lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)"
    (tmp_path / "net.py").write_text(f"import jax\ndef make(): return (lambda x: {loop}), (1.0,)")
    run = opdiff("mode=accuracy", "model=net.py:make", GRAD, "fail_on=diff")
    assert run.code == 1 and "its derivative was not checked" in run.out
    opdiff("mode=accuracy", "model=net.py:make", "transforms=vmap").refused("none and grad")


def test_a_dump_keeps_them_and_a_new_trace_finds_no_change(opdiff, model):
    assert not opdiff("mode=record", model("own_rule"), GRAD).findings
    (finding,) = opdiff("mode=replay", "trust_programs=true").findings
    assert (finding["verdict"], finding["op_name"]) == ("derivative", "swish")
    assert opdiff("mode=replay", model("own_rule"), "fail_on=diff").code == 0


def test_an_entry_that_blames_neither_still_covers_a_library_s_formula(opdiff, model, tmp_path):
    entry = "{op: mul, cause: inf, blame: neither, reason: accepted}"
    (tmp_path / "known.yaml").write_text(f"format_version: 1\nknown: [{entry}]")
    assert opdiff("mode=accuracy", model("in_a_library"), "known=known.yaml", "fail_on=diff").code == 0


def test_no_convention_excuses_a_line():
    (finding,) = explain(jax.lax.igamma, np.float32([-1, 2]), np.float32([1, 1])).to_pylist()
    assert (finding["verdict"], finding["cause"]) == ("formula", "nan")


def test_the_larger_share_ranks_first():
    def fn(x):
        mild = (1 + 30 * x) - 1
        grave = (1 + x) - 1
        return mild, grave

    first, second = explain(fn, np.linspace(1e-6, 2e-6, 50, dtype="f")).to_pylist()
    assert first["source"] > second["source"] and first["share"] > 0.9 > 0.1 > second["share"]


def test_a_finding_has_the_dtype_that_lost_the_bits():
    def fn(x):
        return (x + 1).astype(jnp.float32) - 1

    (finding,) = explain(fn, jnp.linspace(0.01, 0.02, 50, dtype=jnp.bfloat16)).to_pylist()
    assert (finding["op_name"], finding["dtype"]) == ("sub", "bfloat16")


@pytest.mark.parametrize("primitive", ["cholesky", "top_k"])
def test_a_wrong_factorisation_or_ranking_is_a_kernel_finding(primitive):
    matrix = np.float32([[4, 1], [1, 3]])
    right = (
        [np.linalg.cholesky(matrix)]
        if primitive == "cholesky"
        else [np.float32([[4], [3]]), np.int32([[0], [1]])]
    )
    facts = Facts(primitive, 1, params={"k": 1, "axis": 1}, outputs=[one.dtype.name for one in right])

    def faults(outputs):
        return Kernel(facts, []).judge([matrix[None]], [[one[None] for one in outputs]], Question()).faults

    assert not faults(right) and faults([right[0] * np.float32(1.01), *right[1:]])


@pytest.mark.parametrize(("bad", "last"), [(-np.inf, lambda y: y), (np.nan, lambda y: y.argmax(-1))])
def test_a_bad_feature_is_no_mask_and_no_index_hides_it(bad, last):
    x = np.linspace(1, 2, 12, dtype="f").reshape(3, 4)
    x[1, 2] = bad
    (finding,) = explain(lambda x, w: last(x @ w), x, np.ones((4, 4), "f")).to_pylist()
    assert finding["verdict"] == "input" and "x[1, 2]" in finding["detail"]
