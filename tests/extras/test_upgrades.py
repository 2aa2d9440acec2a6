"""A model that is traced anew and held to its dump. An edited function stands in for another JAX."""

import sys

import jax
import pytest

from tests.runs import ROOT

TEXT = """import jax, jax.numpy as jnp, numpy as np
from jax import lax
X = np.linspace(1, 2, 24, dtype="f").reshape(4, 6)
def f(x, key):
    y = {}
    y, _ = lax.scan(lambda y, w: (jnp.tanh(y * w), None), y, jnp.linspace(1, 2, 20))
    return y + jax.random.uniform(key) / 1000
def make():
    return f, ({}, jax.random.key(0))
"""
MODEL = "model=net.py:make"
GOOD, FRAGILE = "jnp.log1p(x / 4096) * 4096", "jnp.log(1 + x / 4096) * 4096"


@pytest.fixture
def replay(opdiff, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(before, now, inputs="X"):
        (tmp_path / "net.py").write_text(TEXT.format(before, "X"))
        assert opdiff("mode=record", MODEL).code == 0
        (tmp_path / "net.py").write_text(TEXT.format(now, inputs))
        return opdiff("mode=replay", MODEL, "fail_on=diff")

    return run


def test_an_unchanged_model_has_the_same_bits_and_needs_no_trust(replay, opdiff):
    run = replay(GOOD, GOOD, "X + 1")
    assert run.code == 0 and {(row["status"], row["subject"], row["baseline"]) for row in run.rows} == {
        ("exact", "jax:cpu:jit", "jax:cpu:jit")
    }
    assert "no equation changed. The outputs have the same bits." in run.out
    assert "1 of its 2 arguments differ from the dump's" in run.out
    run = opdiff("mode=replay", "trust_programs=true")
    assert {row["subject"] for row in run.rows} == {"jax:cpu:export"}
    assert "tested only the compiler and the chip" in run.out


@pytest.mark.parametrize(
    ("before", "now", "blame"), [(GOOD, FRAGILE, "subject"), (FRAGILE, GOOD, "baseline")]
)
def test_a_function_that_is_traced_otherwise_has_its_line_and_no_victims(replay, before, now, blame):
    run = replay(before, now)
    assert run.code == 1
    assert [(one["op_name"], one["source"], one["blame"]) for one in run.findings] == [
        ("retraced", "net.py:5", blame)
    ]
    assert f"retraced at net.py:5 got {'worse' if blame == 'subject' else 'better'}" in run.out


def test_other_mathematics_blames_no_side(replay):
    run = replay("x / 4", "-jnp.sin(x)")
    (finding,) = run.findings
    assert (finding["verdict"], finding["blame"], finding["source"]) == ("port", "neither", "net.py:5")
    assert "computes something else from net.py:5 on" in run.out


def test_a_dump_of_something_else_is_refused(replay, opdiff):
    replay(GOOD, GOOD, "X[:2]").refused("other shapes or dtypes")
    opdiff("mode=replay", MODEL, "ops=tanh").refused("ops=")
    opdiff("mode=replay", MODEL, "dump=true").refused("mode=record")
    opdiff("mode=record", MODEL, "ops=tanh")
    opdiff("mode=replay", MODEL).refused("only some")
    opdiff("mode=record", "ops=neg", "inputs=normal")
    opdiff("mode=replay", MODEL).refused("no model")


def test_a_change_of_lowering_between_versions_fails_the_gate_and_names_the_version(opdiff, monkeypatch):
    """The dump is of JAX 0.12.2, whose exp2 is exact on these inputs but whose export of it is not."""
    folder = ROOT / "tests/data/jax_0_12"
    arguments = f"from_dumps={folder}", "fail_on=diff"
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = opdiff("mode=replay", f"model={folder}/powers.py:make", *arguments)
    if jax.__version__ == "0.10.2":
        assert run.code == 1 and run.verdicts == {
            ("exp2", "accuracy", "subject"),
            ("model", "accuracy", "subject"),
        }
        assert "JAX 0.10.2 is wrong" in run.out and "The outputs got worse" in run.out
    else:
        assert run.code == 0
        assert opdiff("mode=accuracy", f"model={folder}/powers.py:make", "fail_on=diff").code == 0


def test_a_known_entry_for_jit_still_covers_the_export(opdiff, tmp_path):
    opdiff("mode=record", "model=opdiff.examples.transformer:overflowing_softmax")
    (tmp_path / "known.yaml").write_text(
        "known:\n- {runner: 'jax:cpu:jit', baseline: 'jax:cpu:jit', reason: x}\n"
    )
    assert opdiff("mode=replay", "trust_programs=true", "fail_on=diff").code == 1
    assert opdiff("mode=replay", "trust_programs=true", "fail_on=diff", "known=known.yaml").code == 0


@pytest.mark.parametrize(
    ("option", "value", "key"),
    [("jax_threefry_partitionable", False, "key"), ("jax_default_prng_impl", "rbg", "jax.random.key(1)")],
)
def test_another_stream_of_random_numbers_blames_no_side_and_names_the_option(
    opdiff, tmp_path, monkeypatch, option, value, key
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = TEXT.format(f"x + jax.random.normal(jax.random.split({key})[1], x.shape)", "X")
    text = text.replace("jax.random.key(0)", "jax.random.key(0, impl='threefry2x32')")
    (tmp_path / "net.py").write_text(text.replace("X = ", f"jax.config.update({option!r}, {value!r}); X = "))
    assert opdiff("mode=record", MODEL).code == 0
    (tmp_path / "net.py").write_text(text)
    run = opdiff("mode=replay", MODEL, "fail_on=diff")
    assert run.code == 1 and {(one["verdict"], one["blame"]) for one in run.findings} == {("port", "neither")}
    assert option in run.out and "got worse" not in run.out and "got better" not in run.out
