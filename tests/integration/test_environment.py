"""No stale or foreign state is used, and nothing of the user's is lost."""

import json
import os
import signal
import subprocess
import sys

import jax
import pyarrow.parquet as pq
import pytest

import opdiff as api
from opdiff.ops.plugin_source import plugin_digest
from opdiff.scratch import remove_abandoned, scratch_folder
from tests.runs import PLANTED, ROOT, Command, snapshot

ONE_CASE = ("mode=accuracy", "cases=neg/default/float32/7/normal")


def in_a_process(folder, *arguments, **variables):
    """JAX reads its variables once, when it is imported."""
    return Command(folder, "cluster=inline", "investigate=0", *arguments, environment=variables).finish()


def software(run):
    metadata = pq.read_schema(run.folder / "output/reports/precision_report.parquet").metadata
    return json.loads(metadata[b"opdiff"])[""]["subject"]


def test_options_for_debugging_are_set_aside_and_others_recorded(opdiff, tmp_path):
    ops = "ops=[log,exp2,softmax,promote_*,off_by_20]"
    arguments = ("mode=accuracy", PLANTED, ops, "dtypes=float32", "fail_on=diff")
    plain = opdiff(*arguments).rows
    aside = dict.fromkeys(("JAX_DISABLE_JIT", "JAX_DEBUG_NANS", "JAX_DEBUG_INFS", "JAX_NO_TRACING"), "1")
    aside |= {"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    aside |= {"JAX_TRANSFER_GUARD": "disallow", "JAX_PLATFORM_NAME": "gpu"}
    run = in_a_process(tmp_path, *arguments, **aside, JAX_ENABLE_X64="1", JAX_RANDOM_SEED_OFFSET="3")
    assert run.code == 1 and run.rows == plain
    assert all(name in run.err for name in aside)
    assert {"jax_enable_x64": "True", "jax_random_seed_offset": "3"}.items() <= software(run).items()


def test_a_model_runs_with_x64_if_the_variable_says_so(tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax, jax.numpy as jnp\njax.config.update('jax_debug_nans', True)\n"
        "def make():\n    return lambda x: jnp.where(x > 0, 1 - jnp.cos(x), jnp.log(x) * 0), "
        "(jnp.linspace(1e-3, 2e-3, 8),)\n"
    )
    run = in_a_process(tmp_path, "mode=accuracy", "model=net.py:make", "fail_on=diff", JAX_ENABLE_X64="1")
    assert run.code == 0 and run.rows[-1]["dtype"] == "float64", run.out


def test_a_model_s_options_do_not_outlast_it(opdiff, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax\njax.config.update('jax_default_matmul_precision', 'highest')\n"
        "jax.config.update('jax_disable_jit', True)\ndef make():\n    return lambda x: x + 1, (1.0,)\n"
    )
    before = dict(jax.config.values)
    assert opdiff("mode=accuracy", "model=net.py:make", "fail_on=diff").code == 0
    changed = {name for name, value in before.items() if jax.config.values[name] != value}
    assert not changed & {"jax_default_matmul_precision", "jax_disable_jit"}


def test_explain_sets_them_aside_too():
    with jax.disable_jit(), jax.debug_nans():
        assert api.explain(lambda x: jax.numpy.log(x), -1.0)["cause"].to_pylist() == ["nan"]


def test_a_bad_setting_is_refused_by_name(opdiff, tmp_path, monkeypatch):
    in_a_process(tmp_path, *ONE_CASE, JAX_ENABLE_X64="maybe").refused("JAX_ENABLE_X64=maybe")
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag=1")
    opdiff(*ONE_CASE).refused("XLA_FLAGS", "Unknown flag")


def test_a_plugin_s_digest_follows_its_own_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    files = {
        "my_plugin.py": "import jax, os\ndef late():\n    from my_kernels import fast\n",
        "my_kernels/__init__.py": "",
        "my_kernels/fast.py": "from . import table\n",
        "my_kernels/table.py": "SCALE = 1\n",
        "my_kernels/unused.py": "",
    }
    (tmp_path / "my_kernels").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, text in files.items():
        before = plugin_digest(["my_plugin"])
        (tmp_path / name).write_text(f"{text}# edited\n")
        assert (plugin_digest(["my_plugin"]) == before) == ("unused" in name), name


def test_a_run_does_not_resume_after_an_edit_to_what_its_plugin_imports(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import kernel\nfrom tests.planted import OPS, planted\n"
        "OPS = (planted('mine', lambda x: kernel.SCALE * x), *OPS)\n"
    )
    arguments = ("cluster=inline", "investigate=0", "plugins=mine", "mode=accuracy", "ops=[mine,slow]")
    (tmp_path / "kernel.py").write_text("SCALE = -1\n")
    first = Command(tmp_path, *arguments, "inputs=[normal,uniform]")
    first.wait_for_shards(1)
    first.process.send_signal(signal.SIGINT)
    assert first.finish().code == 3
    (tmp_path / "kernel.py").write_text("SCALE = -1.5\n")
    run = Command(tmp_path, *arguments, "inputs=[normal,uniform]").finish()
    assert run.verdicts == {("mine", "accuracy", "subject")} and "going on" not in run.err
    assert not (tmp_path / "output/reports/unfinished").exists()


def test_each_program_imports_the_modules_beside_it(opdiff, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "utils.py").write_text("raise ImportError('the wrong utils')\n")
    for side, scale in (("port", 2), ("original", 3)):
        (tmp_path / side).mkdir()
        (tmp_path / side / "utils.py").write_text(f"SCALE = {scale}\n")
        (tmp_path / side / "net.py").write_text(
            "import jax.numpy as jnp, utils\ndef make():\n"
            "    return lambda x: jnp.sin(x) * utils.SCALE, (jnp.linspace(1, 2, 8),)\n"
        )
    run = opdiff("model=port/net.py:make", "baseline=jax", "baseline.model=original/net.py:make")
    del sys.modules["utils"]
    assert run.verdicts == {("mul", "value", "neither")}


def test_only_files_that_opdiff_wrote_are_removed(opdiff, tmp_path):
    reports = tmp_path / "output/reports"
    (finding,) = opdiff(PLANTED, "mode=accuracy", "ops=off_by_20", "investigate=1").findings
    mine = [reports / "repro/repro-mine.py", reports / "evidence/mine/stablehlo.mlir"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\xff mine")
    assert opdiff("mode=report").code == 0 and (reports / finding["repro"]).exists()
    assert opdiff(*ONE_CASE).code == 0
    assert {path for folder in ("repro", "evidence") for path in (reports / folder).rglob("*.*")} == {*mine}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("accept=notes.txt/known.yaml", "notes.txt"),
        ("accept=/proc/known.yaml", "/proc"),
        ("accept=notes.txt", "did not write"),
        ("mode=lowering lowering.dir=notes.txt/lowerings", "notes.txt"),
        ("report_dir=blocked", "findings.csv"),
        ("dump=true dump_dir=blocked", "dump.h5"),
        ("report_dir=scripts", "repro"),
    ],
)
def test_every_destination_is_checked_before_the_sweep(opdiff, tmp_path, argument, words):
    for name in ("blocked/findings.csv", "blocked/dump.h5", "scripts"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("notes.txt", "scripts/repro"):
        (tmp_path / name).write_text("my notes")
    before = snapshot(tmp_path)
    opdiff(*ONE_CASE, *argument.split()).refused(words)
    assert snapshot(tmp_path) == before


def test_the_folder_of_a_killed_process_goes_and_one_in_use_stays(tmp_path):
    killed = (
        f"import os, opdiff.scratch as s\nwith s.scratch_folder({str(tmp_path)!r}): os.kill(os.getpid(), 9)"
    )
    (mine := tmp_path / "opdiff-mine").mkdir()
    with scratch_folder(tmp_path) as in_use:
        subprocess.run([sys.executable, "-c", killed], cwd=ROOT)
        assert len(os.listdir(tmp_path)) == 3
        remove_abandoned(tmp_path)
        assert set(tmp_path.iterdir()) == {mine, in_use}


def test_run_raises_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "import atexit, os, sys\natexit.register(print, 'goodbye', file=sys.stderr)\n"
        "def raises():\n    raise ValueError('no weights')\ndef dies():\n    os._exit(1)\n"
    )
    with pytest.raises(api.Refusal, match="no weights"):
        api.run(mode="accuracy", model="net.py:raises", cluster="inline")
    with pytest.raises(api.Unfinished, match="exited with 1"):
        api.run(mode="accuracy", model="net.py:dies", cluster="inline")
