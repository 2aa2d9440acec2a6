"""Verdicts and the catalogue's index in `cache_dir`: the same answers, and never stale ones."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opdiff.engine.kinds import catalogue, indexing
from opdiff.runners.base import Runner
from opdiff.runners.jax_runner import JaxRunner
from tests.runs import PLANTED

ONE = ("cases=tanh/default/float32/4099/normal", "cache_dir=cache")
WITHOUT_JAX = (
    "import sys; sys.modules['jax'] = sys.modules['numpy'] = None; "
    "from opdiff.cli.main import main; sys.exit(main())"
)


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or function(*arguments))
    return calls


@pytest.fixture
def judged(monkeypatch):
    return calls_of(monkeypatch, catalogue, "judge_op")


def test_a_warm_run_calls_every_kernel_and_judges_nothing_again(opdiff, judged, monkeypatch):
    called = calls_of(monkeypatch, Runner, "run")
    choice = ("ops=[exp2,reduce_max,dot]", "dtypes=float32", "cache_dir=cache")
    cold = opdiff(*choice)
    rows, findings, kernels = cold.rows, cold.findings, len(called)
    assert findings and len(judged) == len(rows)
    warm = opdiff(*choice)
    assert (warm.rows, warm.findings, warm.out) == (rows, findings, cold.out)
    assert len(called) == 2 * kernels and len(judged) == len(rows)


def test_one_other_output_is_found_in_a_warm_run(opdiff, monkeypatch):
    assert not opdiff(*ONE).verdicts
    right = JaxRunner._outputs

    def wrong_at_one_place(*arguments):
        output = right(*arguments)[0].copy()
        output[0, 2000] *= 1.001
        return (output,)

    monkeypatch.setattr(JaxRunner, "_outputs", wrong_at_one_place)
    assert opdiff(*ONE).verdicts == {("tanh", "accuracy", "subject")}


def test_a_verdict_does_not_outlive_what_it_depends_on(opdiff, judged, monkeypatch, tmp_path):
    def is_judged(*more):
        judged.clear()
        assert opdiff(*ONE, *more).rows
        return bool(judged)

    assert is_judged() and not is_judged()
    assert is_judged("seed=1") and is_judged("mode=accuracy") and is_judged("baseline=jax")
    assert opdiff(*ONE, "tolerance.ulp32=0.6").verdicts
    for path in tmp_path.glob("cache/verdicts-*/*"):
        path.write_bytes(path.read_bytes().replace(b"close", b"exact"))
    assert is_judged()
    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", "AVX512F")
    assert is_judged()
    monkeypatch.setattr("opdiff.engine.worker.process.build", lambda: "edited")
    assert is_judged()
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name) + "1" * (name == "scipy"))
    assert is_judged()


def test_a_plugins_op_is_judged_each_time(opdiff, judged):
    runs = [opdiff(PLANTED, "mode=accuracy", "ops=healthy", "cache_dir=cache").rows for _ in range(2)]
    assert len(judged) == 2 * len(runs[0]) > 0


@pytest.mark.parametrize("command", ["ops=epx", "dtypes=flaot32", "mode=list", "mode=list ops=[sigmoid,dot]"])
def test_with_a_stored_index_the_answer_is_the_same_and_needs_no_jax(opdiff, command):
    arguments = [*command.split(), "cache_dir=cache"]
    first = opdiff(*arguments)
    again = subprocess.run([sys.executable, "-c", WITHOUT_JAX, *arguments], capture_output=True, text=True)
    assert (again.returncode, again.stdout, again.stderr) == (first.code, first.out, first.err)


def test_an_index_does_not_outlive_what_it_depends_on(opdiff, monkeypatch, tmp_path):
    made = calls_of(monkeypatch, indexing, "names_of")

    def is_made(*more):
        made.clear()
        assert opdiff("mode=list", "ops=exp", "cache_dir=cache", *more).code == 0
        return bool(made)

    assert is_made() and not is_made()
    assert "healthy" in opdiff("mode=list", "cache_dir=cache", PLANTED).out
    opdiff("ops=healthy", "cache_dir=cache").refused("no op matches")
    (stored,) = tmp_path.glob("cache/index-*/*")
    stored.write_bytes(stored.read_bytes().replace(b"tanh", b"tamh"))
    assert is_made()
    monkeypatch.setattr("opdiff.engine.index.stored.build", lambda: "edited")
    assert is_made()
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name) + "1" * (name == "jax"))
    assert is_made()


def test_a_jax_that_hides_the_installed_one_does_not_get_its_index(opdiff, tmp_path):
    assert opdiff("mode=list", "cache_dir=cache").code == 0
    (tmp_path / "jax.py").write_text("raise ValueError('the checkout')")
    command = [sys.executable, "-m", "opdiff", "mode=list", "cache_dir=cache"]
    assert "the checkout" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_fork_keeps_the_cache_keys_of_the_code_that_it_runs(tmp_path):
    shutil.copytree(
        Path(indexing.__file__).parents[2], tmp_path / "opdiff", ignore=shutil.ignore_patterns("__pycache__")
    )
    keys = "from opdiff.identity import *; print(build(), programs_digest())"
    preload = "from opdiff.engine.cluster.forking.server import preload; preload([])"
    edit = "open('opdiff/ops/new.py', 'w').write('#')"
    before, forked, after = (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split()
        for code in (keys, f"{preload}; {edit}; {keys}", keys)
    )
    assert forked == before and not set(after) & set(before)


@pytest.mark.parametrize("folder", ["/dev/null/cache", "~no_such_user/cache"])
def test_an_odd_cache_folder_does_not_fail_the_run(opdiff, folder):
    assert [row["status"] for row in opdiff(ONE[0], f"cache_dir={folder}").rows] == ["close"]
