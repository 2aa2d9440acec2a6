"""The scripts in launch/ pass ShellCheck."""

import subprocess

import pytest

from tests.runs import ROOT


def complaints(text):
    return subprocess.run(["shellcheck", "-"], input=text, capture_output=True, text=True).stdout


@pytest.mark.parametrize("script", sorted(ROOT.glob("launch/*.sh")), ids=lambda script: script.name)
def test_a_script_passes(script):
    assert complaints(script.read_text()) == ""


def test_a_mistake_fails():
    assert complaints((ROOT / "launch/slurm.sh").read_text().replace('"$@"', "$@"))
