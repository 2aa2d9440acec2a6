"""With `fail_on`, exit 0 means that all that was asked for was checked."""

import random
from fnmatch import fnmatch

import pytest
import yaml

from tests.runs import PLANTED

GATE = "fail_on=diff"
HEAD = "import jax, jax.numpy as jnp, numpy as np\nx = np.linspace(1, 2, 16, dtype='f4').reshape(4, 4)\n"


@pytest.fixture
def model(tmp_path):
    def write(body, make="return f, (x,)"):
        (tmp_path / "net.py").write_text(f"{HEAD}def f(x):\n    {body}\ndef make():\n    {make}\n")
        return "model=net.py:make"

    return write


def names_unchecked(run, *words):
    lines = [line for line in run.out.splitlines() if line.startswith("not checked: ")]
    assert run.code == 1 and any(all(word in line for word in words) for line in lines), run.out + run.err
    for name in ("junit.xml", "precision_report.html", "precision_report.md"):
        assert "not checked" in (run.folder / "output/reports" / name).read_text().lower()


def accepted_passes(opdiff, *arguments):
    opdiff(*arguments, GATE, "accept=known.yaml")
    run = opdiff(*arguments, GATE, "known=known.yaml")
    assert run.code == 0 and "not checked" not in run.out, run.out + run.err


def test_a_replay_without_the_plugin(opdiff):
    opdiff(PLANTED, "mode=record", "ops=[healthy,neg]", "inputs=normal", "dtypes=float32")
    names_unchecked(opdiff("mode=replay", GATE), "healthy", "name its plugin")
    assert opdiff("mode=report", GATE).code == 1
    assert opdiff("mode=replay").code == 0 and opdiff("mode=replay", GATE, "ops=neg").code == 0
    accepted_passes(opdiff, "mode=replay")


@pytest.mark.parametrize("asked", ["ops=[neg,exp]", "dtypes=[float32,bf16]", "transforms=[none,grad]"])
def test_what_a_dump_does_not_have(opdiff, asked):
    opdiff("mode=record", "ops=neg", "inputs=normal", "dtypes=float32")
    names_unchecked(opdiff("mode=replay", GATE, asked), "the dump has no", asked.split(",")[1][:-1])
    accepted_passes(opdiff, "mode=replay", asked)


def test_a_lost_kernel_is_a_finding(opdiff, monkeypatch):
    opdiff(PLANTED, "mode=record", "ops=[loses_its_kernel,no_subject]", "inputs=normal")
    monkeypatch.setenv("PLANTED_LOSS", "1")
    run = opdiff(PLANTED, "mode=replay", GATE)
    assert run.code == 1 and run.verdicts == {("loses_its_kernel", "error", "subject")}
    assert "lost a kernel" in run.out


def test_an_op_that_the_dump_s_jax_lacked_has_not_got_worse(opdiff, monkeypatch):
    monkeypatch.setenv("PLANTED_LOSS", "1")
    opdiff(PLANTED, "mode=record", "ops=[new_and_wrong,healthy]", "inputs=normal")
    monkeypatch.delenv("PLANTED_LOSS")
    run = opdiff(PLANTED, "mode=replay", GATE)
    assert run.code == 1 and run.verdicts == {("new_and_wrong", "accuracy", "subject")}
    assert "0 got worse" in run.out and "1 had no result in it" in run.out


@pytest.mark.parametrize(
    ("op", "blame"),
    [
        ("adds_none", "subject"),
        ("says_unsupported", "subject"),
        ("twin_adds_none", "baseline"),
        ("twin_says_unsupported", "baseline"),
    ],
)
def test_words_do_not_make_an_error_a_missing_kernel(opdiff, op, blame):
    run = opdiff(PLANTED, GATE, f"ops={op}", "inputs=normal")
    assert run.code == 1 and run.verdicts == {(op, "error", blame)}


def test_a_missing_kernel_passes(opdiff):
    run = opdiff(PLANTED, GATE, "ops=[no_subject,no_such_dtype]", "inputs=normal")
    assert run.code == 0 and [row["status"] for row in run.rows] == ["unsupported"] * 2


@pytest.mark.parametrize(("op", "cause"), [("raises_later", "error"), ("shrinks_later", "unstable")])
def test_a_second_call_that_fails(opdiff, op, cause):
    run = opdiff(PLANTED, GATE, "mode=accuracy", f"ops={op}", "inputs=special")
    assert run.code == 1 and run.verdicts == {(op, cause, "subject")} and "in a second run" in run.out


def test_an_op_without_a_truth(opdiff):
    names_unchecked(opdiff(PLANTED, GATE, "ops=no_truth", "inputs=normal"), "no_truth", "no truth")
    names_unchecked(opdiff(GATE, "mode=accuracy", "ops=rng_bit_generator"), "no truth")
    assert opdiff(GATE, "mode=accuracy", "ops=rng_bit_*").code == 0, "a convention covers it in a suite"


def test_a_case_id_that_matches_nothing(opdiff):
    run = opdiff(GATE, "mode=accuracy", "cases=[neg/default/float32/7/normal,neg/default/float32/7/nromal]")
    names_unchecked(run, "nromal")


def test_an_exhaustive_sweep_of_nothing(opdiff):
    arguments = (PLANTED, GATE, "mode=accuracy")
    names_unchecked(opdiff(*arguments, "cases=undefined/*/float32/*/exhaustive@50"), "no defined result")
    run = opdiff(
        *arguments, "cases=[healthy/*/float32/7/normal,neg/*/float32/7/normal,add/*/float32/*/exhaustive]"
    )
    names_unchecked(run, "add/*/float32/*/exhaustive")
    run = opdiff(GATE, "mode=accuracy", "ops=add", "inputs=exhaustive", "dtypes=[float32,float8_e5m2]")
    names_unchecked(run, "add has no exhaustive float32")


def test_skipping_every_case_leaves_the_dump(opdiff, tmp_path):
    before = opdiff("mode=record", "ops=neg", "inputs=normal").dump.read_bytes()
    (tmp_path / "known.yaml").write_text("known: [{reason: r, action: skip}]")
    run = opdiff("mode=record", "ops=abs", "known=known.yaml", GATE)
    assert run.code == 0 and run.dump.read_bytes() == before and "dump:" not in run.out


def test_an_equation_that_was_not_judged(opdiff, model):
    source = model("return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x) + 1")
    names_unchecked(opdiff(GATE, "mode=accuracy", source), "pure_callback at net.py:4")
    accepted_passes(opdiff, "mode=accuracy", source)


@pytest.mark.parametrize("mode", ["mode=accuracy", "mode=record", "baseline=jax"])
def test_a_print_needs_no_check(opdiff, model, mode):
    printing = "lambda y, _: (jax.debug.print('{}', y[0, 0], ordered=True) or y * 2, None)"
    run = opdiff(GATE, mode, model(f"jax.debug.print('hi'); return jax.lax.scan({printing}, x, length=2)[0]"))
    assert run.code == 0, run.out
    assert run.rows[-1]["op_name"] == "model" and run.rows[-1]["status"] != "unsupported"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return jnp.sqrt(jnp.square(x * 5e20) + 1)", "NaN or infinite in other places than in float64"),
        (
            "return jax.pure_callback(np.cos, jax.ShapeDtypeStruct(x.shape, x.dtype), x)",
            "not measured against float64",
        ),
        ("return jnp.log(-x)", "not measured against float64"),
    ],
)
def test_no_distance_is_given_that_was_not_measured(opdiff, model, body, said):
    out = opdiff("mode=accuracy", model(body)).out
    assert said in out and " 0 from float64" not in out


def test_outputs_that_turn_to_nan_are_not_apart_by_zero():
    import numpy as np

    from opdiff.checks.kernel.facts import Facts
    from opdiff.checks.kernel.outputs import judge_outputs
    from opdiff.report import words
    from opdiff.settings import Tolerance

    ours, theirs = np.float32([[np.nan, 1, 2]]), np.float32([[0, 1, 2]])
    verdict = judge_outputs([[ours], [theirs]], [theirs.astype(float)], Tolerance(), Facts("model", 1))
    assert "33% of output 0 differs, infinitely far" in words.detail(verdict.faults[0])
    assert "infinitely far apart" in verdict.note


# What each op does, written down apart from the engine: the cause of its fault, if it has one.
FAULTS = {"healthy": None, "no_subject": None, "off_by_20": "accuracy", "one_nan": "nan"}
FAULTS |= {"raises": "error", "adds_none": "error", "no_truth": "unchecked", "loses_its_kernel": None}


def expected_faults(ops, mode):
    if mode == "without the plugin":
        return dict.fromkeys(ops, "unchecked")
    causes = {op: FAULTS[op] for op in ops}
    if mode in ("mode=record", "mode=replay", "baseline=jax"):  # These do not ask for the truth.
        causes = {op: cause if cause == "error" else None for op, cause in causes.items()}
    if mode == "mode=replay" and "loses_its_kernel" in ops:
        causes["loses_its_kernel"] = "error"
    return {op: cause for op, cause in causes.items() if cause}


def covers(entry, op, cause):
    if not fnmatch(op, entry["op"]):
        return False
    if entry.get("action") == "skip":
        return True
    fits_action = cause == "unchecked" or (cause == "error") == (entry.get("action") == "expect_error")
    return fits_action and entry.get("cause", cause) == cause and "max_ulp" not in entry


@pytest.mark.parametrize("seed", range(40))
def test_the_gate_keeps_its_promise(opdiff, tmp_path, monkeypatch, seed):
    pick = random.Random(seed)
    modes = [
        "mode=accuracy",
        "mode=compare",
        "mode=record",
        "baseline=jax",
        "mode=replay",
        "without the plugin",
    ]
    ops, mode = pick.sample(sorted(FAULTS), pick.randint(1, 3)), modes[seed % len(modes)]
    kinds = [{}, {"action": "skip"}, {"action": "expect_error"}, {"max_ulp": 1}]
    kinds += [{"cause": cause} for cause in ("accuracy", "nan", "unchecked")]
    entries = [
        {"reason": "r", "op": op, **pick.choice(kinds)} for op in ops for _ in range(pick.randint(0, 2))
    ]
    entries = [{**entry, "op": f"{entry['op']}*"} for entry in entries]
    (tmp_path / "known.yaml").write_text(yaml.safe_dump({"known": entries}))
    arguments = [PLANTED, f"ops=[{','.join(ops)}]", "inputs=normal", mode]
    if mode in ("mode=replay", "without the plugin"):
        opdiff(*arguments[:-1], "mode=record")
        monkeypatch.setenv("PLANTED_LOSS", "1")
        arguments = [PLANTED, mode] if mode == "mode=replay" else ["mode=replay"]

    run = opdiff(*arguments, GATE, "known=known.yaml")

    faults = expected_faults(ops, mode).items()
    uncovered = [op for op, cause in faults if not any(covers(entry, op, cause) for entry in entries)]
    assert run.code == int(bool(uncovered) or "stale: " in run.out), (ops, mode, entries, run.out, run.err)
    assert {row["op_name"] for row in run.rows} == set(ops)
    assert all(op in run.out for op in uncovered), "each is named"
