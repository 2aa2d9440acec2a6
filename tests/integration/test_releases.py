"""What earlier releases stored still opens, and what was written against them still runs.

Commit c2709fc wrote `tests/data/release_0_1`. Add a folder for a new format, and never change an old one.
"""

import csv
import hashlib
import shutil
import sys

import h5py
import numpy as np
import pytest

import opdiff as api
from opdiff.runners.jax_runner import JaxRunner
from tests.runs import ROOT

DATA = ROOT / "tests/data"
RELEASE = DATA / "release_0_1"


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(RELEASE), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return "plugins=my_ops"


def stored_findings(name):
    with (RELEASE / name / "findings.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_stored_files_are_unchanged():
    for line in (DATA / "SHA256SUMS").read_text().splitlines():
        digest, name = line.split()
        assert hashlib.sha256((DATA / name).read_bytes()).hexdigest() == digest, name


def test_a_plugin_written_as_its_manual_shows_runs(opdiff, plugin):
    rows = opdiff(plugin, "ops=log10", "inputs=[normal,uniform]").rows
    assert len(rows) == 4 and {row["all_close"] for row in rows} == {"True"}


def judged(run):
    """The release listed no row for what it left unchecked."""
    return [one for one in run.findings if one["verdict"] != "unchecked"]


def test_its_dump_opens_whole_and_replays(opdiff, plugin):
    with api.open_dump(RELEASE / "ops") as cases:
        assert len(cases) == 5 and all(case.inputs and case.outputs for case in cases.values())
    rows = opdiff("mode=replay", f"from_dumps={RELEASE}/ops", plugin).rows
    assert len(rows) == 5 and all(row["all_close"] for row in rows)


def test_its_known_file_covers_the_run_that_it_was_made_for(opdiff, plugin, monkeypatch):
    # JAX answers as it did in that run, since entries go stale once a later version mends their faults.
    with api.open_dump(RELEASE / "ops") as stored:
        outputs = {name.split("/")[0]: case.outputs for name, case in stored.items()}
    monkeypatch.setattr(JaxRunner, "_outputs", lambda _, program, inputs: outputs[program.key[0]])
    cases = ",".join({finding["case_id"] for finding in stored_findings("ops")})
    run = opdiff(plugin, f"cases=[{cases}]", f"known={RELEASE}/known.yaml", "fail_on=diff")
    assert run.code == 0 and {row["status"] for row in run.rows} == {"known"}


def test_its_model_s_dump_gives_the_findings_of_its_capture(opdiff):
    run = opdiff("mode=replay", f"from_dumps={RELEASE}/model", "trust_programs=true")
    told = ("case_id", "source", "verdict", "cause", "worst_input", "subject_value", "true_value", "detail")
    ours, theirs = (
        {tuple(map(one.get, told)) for one in side} for side in (judged(run), stored_findings("model"))
    )
    assert len(run.rows) == 11 and ours == theirs


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "ops",
            ["at 4099 values, one NaN at 4098 -> 3.49459052, should be nan", "53.4 ULP at -96.1923294 ->"],
        ),
        ("model", ["348267 times as much)", "Not judged (1): model at its top level"]),
    ],
)
def test_its_results_are_reported_again(opdiff, tmp_path, name, phrases):
    shutil.copytree(RELEASE / name, tmp_path / "output/reports", ignore=shutil.ignore_patterns("*.csv"))
    run, stored = opdiff("mode=report"), stored_findings(name)
    ours, theirs = (
        sorted([one[column] for column in stored[0]] for one in side) for side in (judged(run), stored)
    )
    unchecked = [one["op_name"] for one in run.findings if one["verdict"] == "unchecked"]
    assert unchecked == (["pure_callback"] if name == "model" else [])
    assert ours == theirs and "on ordinary inputs)" not in run.out
    assert all(phrase in run.out for phrase in phrases), run.out


def test_a_dump_and_a_known_file_of_format_1_open(opdiff, tmp_path):
    stored = shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "stored")
    run = opdiff("mode=replay", f"from_dumps={stored}", f"known={stored}/known.yaml")
    assert len(run.rows) == 12 and {row["status"] for row in run.rows} == {"exact"}


def test_a_model_s_dump_of_format_1_opens(opdiff):
    """JAX loads an export for about six months. After that its cases must still be named."""
    rows = opdiff(
        "mode=replay", f"from_dumps={ROOT}/tests/data/format_1/model.h5", "trust_programs=true"
    ).rows
    assert [(row["op_name"], row["source"]) for row in rows] == [
        ("cumsum", "net.py:5"),
        ("gather", "net.py:5"),
        ("model", ""),
    ]
    assert all(row["status"] == "exact" or "cannot be loaded" in row["notes"] for row in rows)


def test_the_first_dump_with_packed_arrays_gives_their_bits():
    weights = np.zeros((512, 512), np.float32)
    weights[::64] = np.arange(4096).reshape(8, 512)
    with api.open_dump(DATA / "format_3") as cases:
        transposed, doubled, whole = cases.values()
        assert transposed.inputs[0].tobytes() == weights.tobytes()
        assert transposed.outputs[0].tobytes() == weights.T.tobytes()
        assert doubled.outputs[0].tobytes() == whole.outputs[0].tobytes() == (weights.T * 2).tobytes()


def test_the_first_dump_of_a_pytorch_model_runs_its_stored_programs(opdiff):
    with h5py.File(DATA / "format_4/dump.h5") as file:
        assert file.attrs["format_version"] == 4
    rows = opdiff("mode=replay", f"from_dumps={DATA}/format_4", "trust_programs=true").rows
    assert [(row["op_name"], row["status"]) for row in rows] == [
        (op, "exact") for op in ("cumsum", "mul", "relu", "model")
    ]
