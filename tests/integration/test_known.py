import pytest
import yaml

from tests.runs import PLANTED

GATE = (PLANTED, "known=known.yaml", "fail_on=diff")


@pytest.fixture
def known(tmp_path):
    def write(*entries):
        text = yaml.safe_dump({"known": [{"reason": "because", **entry} for entry in entries]})
        (tmp_path / "known.yaml").write_text(text)

    return write


def test_an_accepted_run_is_a_gate_with_tight_bounds(opdiff, monkeypatch):
    ops = "ops=[drifting,one_nan,raises,exp2]"
    monkeypatch.setenv("PLANTED_ULP", "40")
    assert opdiff(PLANTED, ops, "accept=known.yaml", "fail_on=diff").code == 1
    run = opdiff(*GATE, ops)
    assert run.code == 0 and not run.verdicts
    assert {row["status"] for row in run.rows if row["op_name"] != "exp2"} == {"known"}
    assert opdiff(*GATE, ops, "inputs=normal").code == 0, "a narrower run makes nothing stale"

    monkeypatch.setenv("PLANTED_ULP", "45")
    run = opdiff(*GATE, ops)
    assert run.code == 1 and run.verdicts == {("drifting", "accuracy", "subject")}

    monkeypatch.setenv("PLANTED_ULP", "0")
    run = opdiff(*GATE, ops, "accept=known.yaml")
    assert run.code == 1 and not run.verdicts and run.out.count("stale: known.yaml") == 1
    assert opdiff(*GATE, ops).code == 0, "accepting again drops the stale entry and keeps the rest"


def test_accepting_one_cause_does_not_hide_another(opdiff, known):
    known({"op": "two_faults", "cause": "accuracy"})
    run = opdiff(*GATE, "ops=two_faults", "inputs=normal")
    assert run.code == 1 and run.verdicts == {("two_faults", "nan", "subject")}
    assert [row["status"] for row in run.rows] == ["diff"]


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ({"op": "off_*", "dtype": "FP32", "runner": "jax:cpu:*", "transform": "none"}, "known"),
        ({"version": "jax>=0.10", "max_ulp": 41}, "known"),
        ({"op": ["!healthy"]}, "known"),
        ({"max_ulp": 19}, "diff"),
        ({"max_elements": 1}, "diff"),
        ({"version": "jax<0.10"}, "diff"),
        ({"runner": "jax:tpu:*"}, "diff"),
        ({"runner": "torch:*"}, "diff"),
        ({"baseline": "none"}, "diff"),
        ({"dtype": "bf16"}, "diff"),
        ({"cause": "nan"}, "diff"),
        ({"action": "expect_error"}, "diff"),
    ],
)
def test_what_an_entry_matches(opdiff, known, entry, status):
    known(entry)
    assert [row["status"] for row in opdiff(*GATE, "ops=off_by_20", "inputs=normal").rows] == [status]


def test_a_skipped_case_does_not_run_and_still_has_a_row(opdiff, known):
    known({"op": "segfaults", "inputs": "special", "action": "skip"})
    run = opdiff(*GATE, "ops=segfaults", "inputs=[normal,special]")
    assert run.code == 0
    assert [(row["status"], row["notes"]) for row in run.rows] == [
        ("exact", ""),
        ("known", "skipped: because"),
    ]


def test_a_formula_in_a_reason_stays_text(opdiff, known):
    known({"op": "off_by_20", "reason": "=1+cmd()"})
    assert opdiff(*GATE, "ops=off_by_20").findings[0]["reason"] == "'=1+cmd()"


CLEAN = "known:\n  - op: off_by_20\n    cause: accuracy\n    max_ulp: 1e2\n    reason: café\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("op:", "Op:").replace("off_by", "OFF_BY").replace("accuracy", "Accuracy ").encode(),
    ],
    ids=["bom and crlf", "utf-16", "letter case"],
)
def test_a_file_as_people_save_it(opdiff, tmp_path, data):
    (tmp_path / "known.yaml").write_bytes(data)
    run = opdiff(*GATE, "ops=off_by_20")
    assert run.code == 0 and run.findings[0]["reason"] == "café"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("known:\n  - op: exp\n", "needs a reason"),
        ("known:\n  - {reason: r, opp: exp}\n", 'Did you mean "op"'),
        ("known:\n  - {reason: r, op: epx}\n", 'Did you mean "exp"'),
        ("known:\n  - {reason: r, cause: acuracy}\n", 'Did you mean "accuracy"'),
        ("known:\n  - {reason: r, cause: crash}\n", "expect_error"),
        ("known:\n  - {reason: r, max_ulp: lots}\n", "max_ulp"),
        ("known:\n  - {reason: r, version: '<0.12'}\n", "jax<0.12"),
        ("known:\n  - {reason: r, op: exp, op: log}\n", "appears twice"),
        ("known:\n  - {reason: r, op: }\n", "empty"),
        ("known:\n\t- reason: r\n", "not valid YAML"),
        ("- reason: r\n", 'under "known"'),
        ("format_version: 2\nknown: []\n", "format version 2"),
    ],
)
def test_a_bad_file_is_refused(opdiff, tmp_path, text, words):
    (tmp_path / "known.yaml").write_text(text)
    opdiff(*GATE, "ops=neg").refused("known.yaml", words)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("transform: gard", 'Did you mean "grad"'),
        ("dtype: !float32", 'quote it: "!float32"'),
        ("dtype: [!float32 , int8]", "quote it"),
        ("op: '!epx'", 'Did you mean "exp"'),
        ("inputs: nromal", 'Did you mean "normal"'),
        ("max_ulp: {nromal: 3}", 'Did you mean "normal"'),
        ("variant: defualt", 'Did you mean "default"'),
        ("category: reducton", 'Did you mean "reduction"'),
        ("shape: 4 by 4", "not a shape"),
        ("verdict: formual", 'Did you mean "formula"'),
    ],
)
def test_a_misspelt_name_is_refused(opdiff, tmp_path, keys, words):
    (tmp_path / "known.yaml").write_text(f"known:\n  - reason: r\n    {keys}\n")
    opdiff(*GATE, "ops=neg").refused("known.yaml", words)


@pytest.mark.parametrize("before", ["0", "30"])
def test_each_input_family_has_its_own_bound(opdiff, monkeypatch, before):
    monkeypatch.setenv("PLANTED_ULP", before)
    opdiff(PLANTED, "ops=by_size", "accept=known.yaml")
    assert opdiff(*GATE, "ops=by_size").code == 0
    monkeypatch.setenv("PLANTED_ULP", "200")
    run = opdiff(*GATE, "ops=by_size", "inputs=normal")
    assert run.code == 1 and run.verdicts == {("by_size", "accuracy", "subject")}


@pytest.mark.parametrize(
    ("entry", "other"),
    [
        ({"op": "off_by_20", "cause": "accuracy"}, "mode=replay"),
        ({"op": "off_by_20", "cause": "accuracy"}, "baseline=jax"),
        ({"op": "off_by_20", "cause": "accuracy"}, "mode=lowering"),
        ({"op": "wrong_twin", "blame": "baseline"}, "mode=accuracy"),
        ({"op": "twin_adds_none", "blame": "baseline", "action": "expect_error"}, "mode=record"),
    ],
)
def test_an_entry_is_stale_only_in_a_run_that_asks_its_question(opdiff, known, tmp_path, entry, other):
    known(entry)
    arguments = (*GATE, f"ops={entry['op']}", "inputs=normal")
    assert opdiff(*arguments).code == 0
    for _ in range(2):  # A lowering is compared from its second run on.
        run = opdiff(*arguments, other, "accept=known.yaml")
        assert run.code == 0 and "stale" not in run.out
    assert len(yaml.safe_load((tmp_path / "known.yaml").read_text())["known"]) == 1


def test_an_accepted_model_finding_is_bounded_and_stays_with_its_function(opdiff, tmp_path):
    def run(x, before="x", name="versine", key="known=known.yaml"):
        (tmp_path / "net.py").write_text(
            f"import jax.numpy as jnp\ndef {name}(x):\n    return 1 - jnp.cos(x)\ndef make():\n"
            f"    return lambda x: {name}({before}), (jnp.linspace({x}, 2 * {x}, 64),)\n"
        )
        return opdiff("mode=accuracy", "model=net.py:make", "fail_on=diff", key)

    assert run(0.003, key="accept=known.yaml").code == 1
    assert run(0.003).code == run(0.003, before="jnp.abs(-x)").code == 0
    assert run(0.0001).verdicts == run(0.003, name="other").verdicts == {("sub", "accuracy", "neither")}
