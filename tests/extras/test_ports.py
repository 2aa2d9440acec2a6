"""A port against its original, on the command line."""

import re
import shutil
import subprocess
import sys

import h5py
import pytest

import opdiff as api
from tests.runs import ROOT

PORTS = ROOT / "tests/ports"
PORT, ORIGINAL = "model=opdiff.examples.port:make", "baseline.model=opdiff.examples.original:make"
CORRECTED = "model=opdiff.examples.port:corrected"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def line_of(file, function, comment):
    text = (PORTS / file).read_text()
    end = text.index(comment, text.index(f"def {function}("))
    return f"{PORTS / file}:{text[:end].count(chr(10)) + 1}"


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("stem", "padding=[(1, 1), (1, 1)] agrees"),
        ("gated_mlp", "approximate=False agrees"),
        ("rmsprop_step", "sqrt(x) + 1e-08 agrees"),
    ],
)
def test_a_reported_slip_has_both_lines_and_its_correction_passes(opdiff, name, cure):
    port, rest = (
        f"model={PORTS}/reported.py:{name}",
        (f"baseline.model={PORTS}/reported_originals.py:{name}", "fail_on=diff"),
    )
    run = opdiff(port, *rest)
    (finding,) = run.findings
    assert run.code == 1 and (finding["verdict"], finding["remedy"], finding["share"]) == (
        "port",
        cure,
        "1.0",
    )
    assert finding["source"] == line_of("reported.py", name, "# culprit")
    assert finding["baseline_source"] == line_of("reported_originals.py", name, "# the port differs")
    assert float(finding["subject_value"]) != float(finding["baseline_value"])
    run = opdiff(f"{port}_corrected", *rest)
    assert run.code == 0 and "The port computes what the original does" in run.out
    assert "computed values" in run.out and "which rounding explains" in run.out


def test_the_readme_shows_what_its_example_prints(opdiff):
    readme = (ROOT / "README.md").read_text()
    run = opdiff(*re.search(r"python -m opdiff (.*)", readme)[1].split())
    shown = readme.split("```text\n")[1].split("```")[0]
    assert all(line in run.out.splitlines() for line in shown.splitlines())


def test_the_example_port_has_its_two_mistakes(opdiff):
    run = opdiff(PORT, ORIGINAL)
    assert [(one["module"], one["function"]) for one in run.findings] == [
        ("norm", "jax.nn.standardize"),
        ("Block", "jax.nn.gelu"),
    ]
    assert sum(float(one["share"]) for one in run.findings) == pytest.approx(1)
    assert opdiff("mode=report").out.splitlines()[:-1] == run.out.splitlines()[:-2]


def test_a_recorded_original_serves_where_there_is_no_pytorch(opdiff, tmp_path):
    live = opdiff(PORT, ORIGINAL, "out=live").table("findings.csv", "live")
    recorded = opdiff("mode=Record", ORIGINAL)
    assert [(row["status"], row["subject"]) for row in recorded.rows] == [("recorded", "torch:cpu:eager")]
    with h5py.File(recorded.dump) as file, api.open_dump(recorded.dump) as cases:
        assert file.attrs["format_version"] == 2
        assert [one.shape for case in cases.values() for one in case.outputs] == [(1, 8, 16)]
    (tmp_path / "torch.py").write_text("raise ImportError('there is no PyTorch here')")
    command = [sys.executable, "-m", "opdiff", "cluster=inline", "mode=replay", PORT, "fail_on=diff"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 1
    assert recorded.findings == live
    opdiff("mode=replay").refused("model=")


def test_the_first_dump_of_an_original_still_serves(opdiff):
    stored = f"from_dumps={ROOT}/tests/data/format_2"
    assert len(opdiff("mode=replay", stored, PORT).findings) == 2
    assert opdiff("mode=replay", stored, CORRECTED, "fail_on=diff").code == 0


def test_an_accepted_slip_is_bounded_and_survives_an_edit_elsewhere(opdiff, tmp_path):
    text = (ROOT / "opdiff/examples/port.py").read_text()
    gate = ("model=port.py:make", ORIGINAL, "known=known.yaml", "fail_on=diff")
    (tmp_path / "port.py").write_text(text)
    opdiff("model=port.py:make", ORIGINAL, "accept=known.yaml")
    (tmp_path / "port.py").write_text(
        text.replace("    h = jax.nn.stand", "    x = x * 1\n    h = jax.nn.stand")
    )
    assert opdiff(*gate).code == 0
    (tmp_path / "port.py").write_text(text.replace("= 1e-6", "= 1e-4"))
    assert opdiff(*gate).code == 1


def test_a_rewrite_is_held_to_a_jax_original(opdiff):
    other = "baseline.model=opdiff.examples.port:corrected"
    run = opdiff(PORT, other, "baseline=jax")
    assert [one["source"] for one in run.findings] == [one["baseline_source"] for one in run.findings]
    assert len(run.findings) == 2
    assert [row["status"] for row in opdiff(CORRECTED, other, "baseline=jax").rows] == ["exact"]


def test_files_with_one_name_and_as_editors_save_them(opdiff, tmp_path):
    for folder, name in (("my port", "port"), ("theirs", "original")):
        (tmp_path / folder).mkdir()
        text = (ROOT / f"opdiff/examples/{name}.py").read_text()
        (tmp_path / folder / "net.py").write_text(text, "utf-8-sig", newline="\r\n")
    run = opdiff("model=my port/net.py:make", "Baseline.Model=theirs/net.py:make")
    assert [one["source"] for one in run.findings] == ["my port/net.py:12", "my port/net.py:15"]
    shutil.rmtree(tmp_path / "theirs")
    opdiff("model=my port/net.py:make", "baseline.model=theirs/net.py:make").refused("cannot be read")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("import nowhere", ("the original raised at net.py:3", "No module named 'nowhere'")),
        ("return (lambda x: x @ x), (torch.ones(2, 3),)", ("the original cannot be run at net.py:3", "2x3")),
        ("return (lambda x: None), (torch.ones(2),)", ("the original returns no array",)),
    ],
)
def test_a_broken_original_is_refused_with_its_own_error(opdiff, tmp_path, body, words):
    (tmp_path / "net.py").write_text(f"import jax, torch\ndef make():\n    {body}\n")
    opdiff(PORT, "baseline.model=net.py:make").refused(*words)
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((ORIGINAL,), "goes with model="),
        ((PORT, ORIGINAL, "mode=accuracy"), "mode=compare"),
        ((PORT, ORIGINAL, "mode=record"), "alone in mode=record"),
        ((PORT, ORIGINAL, "baseline=tf"), "leave out baseline=tf"),
        ((PORT, ORIGINAL, "ops=exp"), "ops="),
        ((PORT, ORIGINAL, "path=compile"), "is a JAX program"),
        ((PORT, "baseline.model=net.py"), "baseline.model cannot be"),
        ((PORT, ORIGINAL, "limits.model_bytes=9000"), "limits.model_bytes"),
        ((PORT, ORIGINAL, "limits.cases=5"), "limits.cases"),
    ],
)
def test_what_cannot_be_compared_is_refused(opdiff, arguments, words):
    opdiff(*arguments).refused(words)
