"""The guides work when they are followed from top to bottom.

A `python` block is a file, named by its first line, and a `diff` block edits one. Each command of an `sh`
block runs, and exits with 0 unless its comment says otherwise. A `text` block has lines that the last
command printed.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from tests.runs import ROOT, Run

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


def edit(diff):
    header, *lines = diff.splitlines(keepends=True)
    path = Path(header.removeprefix("--- ").strip())
    old, new = ("".join(line[1:] for line in lines if line.startswith(sign)) for sign in "-+")
    assert path.read_text().count(old) == 1, diff
    path.write_text(path.read_text().replace(old, new))


def check_install(arguments):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"\w+", arguments[arguments.index("-e") + 1])) <= set(extras)


def run_pytest(arguments):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    return Run(done.returncode, done.stdout, done.stderr, Path.cwd())


def run_command(line, opdiff):
    """What the command printed. An install, or a command that needs a cluster, is only checked."""
    match shlex.split(line, comments=True):
        case ["pip", "install", *arguments]:
            check_install(arguments)
            return ""
        case ["python", "-m", "opdiff", *arguments] if "cluster=attach" in arguments:
            assert [to_settings(point, []) for point in compose_points([*arguments, "cluster.address=auto"])]
            return ""
        case ["python", "-m", "opdiff", *arguments]:
            run = opdiff(*(re.sub(r"backend=[gt]pu", "backend=cpu", one) for one in arguments))
        case ["python", "-m", "pytest", *arguments]:
            run = run_pytest(arguments)
        case _:
            pytest.fail(f"this test cannot run: {line}")
    stated = re.search(r"# exits with (\d)", line)
    assert run.code == (int(stated[1]) if stated else 0), f"{line}\n{run.out}{run.err}"
    return run.out


def without_padding(text):
    return re.sub(r" +", " ", text).strip()


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_gives_the_answers_that_it_shows(guide, opdiff, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", guide.read_text(), re.S | re.M)
    assert blocks
    printed = ""
    for language, body in blocks:
        if language == "python":
            Path(body.splitlines()[0].removeprefix("# ")).write_text(body)
        elif language == "diff":
            edit(body)
        elif language == "sh":
            for line in body.splitlines():
                printed = run_command(line, opdiff)
        else:
            assert language == "text"
            for line in body.splitlines():
                assert without_padding(line) in without_padding(printed), printed
