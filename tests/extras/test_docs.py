"""The manual's examples work. `test_guides.py` follows the guides."""

import re
import shlex
import sys

import pytest

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from opdiff.cli.jax_op_diff import translate
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# An accelerator, a cluster, or what `tests/extras` and `tests/tpu` cover.
NEEDS_MORE = re.compile(r"(?<!like_)[gt]pu|cluster=attach|baseline=tf|=compile")


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def narrowed(arguments):
    """The same command on a few cases, so that the whole manual runs in a minute."""
    text = " ".join(arguments)
    if "inputs=exhaustive" in text:
        return [*arguments, "cases=exp/default/float32/*/exhaustive@7f"]
    if re.search(r"model=|cases=|trust_programs|mode=(list|report)", text):
        return arguments
    return [*arguments, *["ops=exp2"] * (not re.search(r"ops=|categories=", text)), "inputs=normal"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_run(page, opdiff, tmp_path, monkeypatch):
    text = page.read_text()
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, code in re.findall(r"```\w+\n# ([\w/]+\.(?:py|yaml))\n(.*?)```", text, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    for command, line in re.findall(r"^(python -m opdiff|jax-op-diff)\b([^#\n]*)", text, re.M):
        arguments = translate(shlex.split(line)) if command == "jax-op-diff" else shlex.split(line)
        if "KEY=VALUE" in arguments:
            continue
        with monkeypatch.context() as patch:
            patch.setenv("RAY_ADDRESS", "auto")
            assert [to_settings(point, []) for point in compose_points(arguments)]
        if not NEEDS_MORE.search(" ".join(arguments)):
            run = opdiff(*narrowed(arguments))
            assert run.code == 0, line + run.out + run.err


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_python_example_runs(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S):
        exec(code, {})
    assert "exp/default/float32/4099/normal" in capfd.readouterr().out


def test_a_dump_reads_as_its_page_shows(opdiff, capfd):
    opdiff("mode=jax-only", "cases=add/default/bfloat16/7/normal")
    exec(block("dump-format.md", "python"), {})
    assert capfd.readouterr().out == "add/default/bfloat16/7/normal [(1, 7), (1, 7), (1, 7)]\n"


def test_the_example_known_file_covers_exp2(opdiff, tmp_path):
    (tmp_path / "known.yaml").write_text(block("known-differences.md", "yaml"))
    assert opdiff("known=known.yaml", "ops=exp2", "inputs=uniform", "fail_on=diff").code == 0


def test_a_packed_array_reads_as_its_page_shows(opdiff, tmp_path):
    source = "import numpy as np\nW = np.random.default_rng(0).random((512, 600), 'f')\n"
    (tmp_path / "net.py").write_text(f"{source}def make(): return (lambda w: w.T), (W,)")
    run = opdiff("mode=record", "model=net.py:make")
    kept = '        assert "packed" in case["outputs"][0]\n        result = array(case["outputs"][0])\n'
    exec(f"{source}{block('dump-format.md', 'python').rstrip()}\n{kept}", names := {})
    assert (names["result"][0] == names["W"].T).all() and run.dump.stat().st_size < 1.1 * names["W"].nbytes
