"""The manual's examples work, and the files that earlier releases stored still open."""

import re
import shutil
import sys

import pytest

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    text = page.read_text()
    for line in re.findall(r"python -m opdiff ([-a-z][^#`\n]*)", text):
        if not line.startswith("--"):
            assert [to_settings(point, []) for point in compose_points(line.split())]
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_a_dump_reads_as_its_page_shows(opdiff, capfd):
    opdiff("mode=jax-only", "cases=add/default/bfloat16/7/normal")
    exec(block("dump-format.md", "python"), {})
    assert capfd.readouterr().out == "add/default/bfloat16/7/normal [(1, 7), (1, 7), (1, 7)]\n"


def test_the_example_op_runs(opdiff, tmp_path, monkeypatch):
    (tmp_path / "my_ops.py").write_text(block("adding-an-op.md", "python"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = opdiff("plugins=my_ops", "ops=log10", "dtypes=[f32,f64]", "inputs=normal").rows
    assert len(rows) == 2 and all(0 < float(row["subject_ulp"]) < 16 for row in rows)


def test_the_example_known_file_covers_exp2(opdiff, tmp_path):
    (tmp_path / "known.yaml").write_text(block("known-differences.md", "yaml").replace("<0.12", ""))
    assert opdiff("known=known.yaml", "ops=exp2", "inputs=uniform", "fail_on=diff").code == 0


def test_a_dump_and_a_known_file_of_format_1_open(opdiff, tmp_path):
    stored = shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "stored")
    run = opdiff("mode=replay", f"from_dumps={stored}", f"known={stored}/known.yaml")
    assert len(run.rows) == 12 and {row["status"] for row in run.rows} == {"exact"}
