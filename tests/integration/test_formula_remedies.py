"""The remedies of `formula` findings: the lines that they name, widened by hand, give what they promise."""

import inspect
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opdiff import explain
from opdiff.checks import model, widening
from opdiff.engine.models.encoding import facts_as_json, facts_from_json
from opdiff.engine.models.records import step_record
from opdiff.judge.apart import norm_apart
from tests.explaining import normal, rows
from tests.graphs import jax_graph, torch_graph

NORMAL = np.random.default_rng(0).standard_normal((8, 64))
SMALL = np.linspace(1e-4, 1e-3, 9, dtype=np.float32)
TRIED = re.compile(r"compute (.+) in (\w+), which takes the error of \S+ from (.+?) to (\S+)\. Advice")
JAX = SimpleNamespace(exp=jnp.exp, cos=jnp.cos, log=jnp.log, to=lambda x, name: x.astype(name))
TORCH = SimpleNamespace(
    exp=torch.exp, cos=torch.cos, log=torch.log, to=lambda x, name: x.to(getattr(torch, name))
)


@pytest.fixture(params=["jax", "torch"])
def graph_of(request):
    """The program takes the framework's functions first."""
    xp, front_end = (JAX, jax_graph) if request.param == "jax" else (TORCH, torch_graph)
    return lambda fn, *args: front_end(lambda *arrays: fn(xp, *arrays), *args)


@pytest.fixture
def reruns(monkeypatch):
    """The widened runs that were started."""
    started, run = [], widening._Widened.run

    def counted(self, graph, arguments=()):
        started.extend([self] if self not in started else [])
        return run(self, graph, arguments)

    monkeypatch.setattr(widening._Widened, "run", counted)
    return started


def remedies(graph):
    kept = []
    _, results = model.examine(graph, kept.append)
    faults = [*(fault for one in kept for fault in one.step.faults), *(one.fault for one in results)]
    return [one.facts["remedy"] for one in faults if one]


def marked(fn):
    """The numbers of its lines that end with `# widen`."""
    lines, first = inspect.getsourcelines(fn)
    return [at for at, line in enumerate(lines, first) if line.endswith("# widen\n")]


def variance(xp, x):
    scaled = x * 2
    squares = (scaled * scaled).mean(-1)  # widen
    mean = scaled.mean(-1)  # widen
    spread = squares - mean * mean  # widen
    return spread / 4


def variance_by_hand(xp, x):
    scaled = xp.to(x * 2, "float32")
    mean = scaled.mean(-1)
    return xp.to((scaled * scaled).mean(-1) - mean * mean, "bfloat16") / 4


def versine(xp, x):
    lost = 1 - xp.cos(x)  # widen
    return lost * 3


def versine_by_hand(xp, x):
    return xp.to(1 - xp.cos(xp.to(x, "float64")), "float32") * 3


def softmax(xp, x):
    weights = xp.exp(x)  # widen
    shares = weights / weights.sum()  # widen
    return shares * 2


def softmax_by_hand(xp, x):
    weights = xp.exp(xp.to(x, "float64"))
    return xp.to(weights / weights.sum(), "bfloat16") * 2


def running_sum(xp, x):
    total = x * 0 + 256
    for _ in range(64):
        total = total + x  # widen
    return total / 2


def running_sum_by_hand(xp, x):
    total = xp.to(x * 0 + 256, "float32")
    for _ in range(64):
        total = total + xp.to(x, "float32")
    return xp.to(total, "bfloat16") / 2


def narrowed(xp, x):
    angle = x.half() if xp is TORCH else x.astype("float16")  # widen
    wave = xp.cos(angle)  # widen
    return wave * 2


def narrowed_by_hand(xp, x):
    return xp.to(xp.cos(x), "float16") * 2


@pytest.mark.parametrize(
    ("fn", "by_hand", "x", "dtype", "pattern"),
    [
        (variance, variance_by_hand, (NORMAL + 8).astype(jnp.bfloat16), "float32", "cancellation"),
        (versine, versine_by_hand, SMALL, "float64", "cancellation"),
        # float32 has the range of bfloat16, so it is of no help here.
        (softmax, softmax_by_hand, (NORMAL[0] + 100).astype(jnp.bfloat16), "float64", "overflow in exp"),
        (running_sum, running_sum_by_hand, (NORMAL[0] / 9 + 0.6).astype(jnp.bfloat16), "float32", "running"),
        (narrowed, narrowed_by_hand, np.float32(NORMAL[0] * 50 + 900), "float32", "narrowing cast"),
    ],
    ids=["variance", "versine", "softmax", "running_sum", "narrowed"],
)
def test_the_advised_lines_widened_by_hand_give_the_promised_error(graph_of, fn, by_hand, x, dtype, pattern):
    graph = graph_of(fn, x)
    (remedy,) = {one for one in remedies(graph) if pattern in one}
    lines, wider, before, after = TRIED.match(remedy).groups()
    assert ([int(one.rpartition(":")[2]) for one in lines.split(", ")], wider) == (marked(fn), dtype)
    (true,) = graph.run(wide=True)
    with jax.enable_x64(True):
        (widened,) = graph_of(by_hand, x).run()
    assert norm_apart(widened, true) == pytest.approx(float(after), rel=0.1)
    stated = np.inf if before == "NaN or infinity" else float(before)
    assert norm_apart(graph.run()[0], true) == pytest.approx(stated, rel=0.1)


def test_each_of_two_findings_gets_its_own_line(graph_of):
    def fn(xp, x):
        first = 1 - xp.cos(x)  # widen
        second = xp.exp(x / 100) - 1  # widen
        return first * 2, second * 2

    named = [TRIED.match(one)[1].rpartition(".py:") for one in remedies(graph_of(fn, SMALL))]
    assert [int(number) for file, _, number in named if "," not in file] == marked(fn)


def test_the_carry_of_a_long_scan_stays_wide_between_its_rounds():
    def total(x):
        return jax.lax.scan(lambda carry, one: (carry + one, None), x[0] * 0, x)[0]

    x = np.full(600, 0.7, jnp.bfloat16)
    (remedy,) = remedies(jax_graph(total, x))
    by_hand = np.asarray(total(jnp.float32(x)).astype(x.dtype))
    error = norm_apart(by_hand, np.asarray(x.astype(float).sum()))
    assert float(TRIED.match(remedy)[4]) == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(
    ("fn", "x", "advice", "runs"),
    [
        (lambda xp, x: xp.log(x - 1), SMALL, "not finite in float64 either", 0),
        (lambda xp, x: x - x * x / 4096, (NORMAL / 9 + 1).astype(jnp.bfloat16), "master weights", 0),
        (lambda xp, x: xp.exp(x), SMALL * 2e5, "overflow in exp", 2),
    ],
    ids=["nan", "lost_update", "output_overflows"],
)
def test_where_no_wider_line_helps_there_is_only_advice(graph_of, reruns, fn, x, advice, runs):
    (remedy,) = remedies(graph_of(fn, x))
    assert remedy.startswith("advice, not tried: ") and advice in remedy and len(reruns) == runs


def test_a_sound_model_is_not_run_again(graph_of, reruns):
    assert not remedies(graph_of(lambda xp, x: xp.cos(x) * 3, SMALL)) and not reruns


@pytest.mark.parametrize(("most", "start"), [(1, "advice, not tried"), (2, "compute the whole model in")])
def test_with_few_reruns_only_what_they_confirmed_is_shown(graph_of, reruns, monkeypatch, most, start):
    monkeypatch.setattr(widening, "MOST_RERUNS", most)
    (remedy,) = remedies(graph_of(variance, (NORMAL + 8).astype(jnp.bfloat16)))
    assert remedy.startswith(start) and len(reruns) == most


def test_a_dump_keeps_the_remedy():
    kept = []
    model.examine(jax_graph(lambda x: versine(JAX, x), SMALL), kept.append)
    (facts,) = (step_record(one.step, "program1", one.share).facts for one in kept if one.step.faults)
    (fault,) = facts_from_json(facts_as_json(facts)).faults
    assert TRIED.match(fault.facts["remedy"]) and fault.facts["is_advice"] is False


def test_the_console_tells_what_was_tried_from_advice(opdiff, tmp_path):
    (tmp_path / "two.py").write_text(
        "import jax.numpy as jnp\n"
        "def fn(x):\n"
        "    lost = 1 - jnp.cos(x)\n"
        "    return lost * 3, jnp.log(-x)\n"
        "def make():\n"
        "    return fn, (jnp.linspace(1e-4, 1e-3, 9),)\n"
    )
    out = opdiff("mode=accuracy", f"model={tmp_path}/two.py:make").out
    assert "its operands were already rounded" in out and "Advice, not tried: for a logarithm" in out
    assert re.findall(r"Remedy, tried: compute \S*(two.py:\d) in float64", out) == ["two.py:3"]
    assert out.count("Remedy, tried") == 1


def test_explain_gives_the_remedy_of_a_pytorch_function():
    (finding,) = explain(lambda x: 1 - torch.cos(x), torch.tensor(SMALL)).to_pylist()
    assert TRIED.match(finding["remedy"])[1] == finding["source"]


def test_a_finding_names_the_output_that_it_harms_beside_another_line_s_nan():
    def two_faults(x, y):
        variance = (x * x).mean(-1) - x.mean(-1) ** 2
        powers = jnp.exp(y)
        return variance, powers / powers.sum(-1, keepdims=True)

    found = {
        one["op_name"]: one["summary"] for one in rows(two_faults, normal(8, 64) + 1000, 100 * normal(4, 8))
    }
    assert "harms output[1]" in found["exp"] and "harms output[0]" in found["sub"]
