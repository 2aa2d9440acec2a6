import sys
from pathlib import Path

import h5py
import pytest
import yaml

from tests.runs import snapshot


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("dtyps=float32", 'Did you mean "dtypes"'),
        ("+dtyps=float32", 'Did you mean "dtypes"'),
        ("ops=epx", 'Did you mean "exp"'),
        ("ops=[exp,epx]", 'Did you mean "exp"'),
        ("-m ops=exp,epx", 'Did you mean "exp"'),
        ("dtypes=flaot32", 'Did you mean "float32"'),
        ("mode=repaly", 'Did you mean "replay"'),
        ("inputs=spesial", 'Did you mean "special"'),
        ("fail_on=dif", 'Did you mean "diff"'),
        ("ops=exp dtypes=int8", "no case matches"),
        ("ops=exp categories=basic", "no case matches"),
        ("ops=[]", "selects nothing"),
        ("shapes=4by4", "not a shape"),
        ("seed=many", "seed cannot be"),
        ("seed=1.5", "whole number"),
        ("seed=1,2", "add -m"),
        ("backend=cpu,gpu", "add -m"),
        ("timeout=0", "timeout cannot be"),
        ("tolerance.ulp32=nan", "tolerance.ulp32 cannot be"),
        ("--mode=replay", "Write mode=replay"),
        ("replay", "KEY=VALUE"),
        ("out=", "out is empty"),
        ("out=${nowhere}", "cannot be resolved"),
        ("cluster=attach", "needs an address"),
        ("cluster.address=127.0.0.1:1", "cluster=attach"),
        ("cluster=attach cluster.address=http://127.0.0.1:8265 ops=neg", "ray job submit"),
        ("backend=tpu backend.chips=3", "1, 2, 4 or 8"),
        ("baseline.backend=tpu", "PyTorch does not run on a TPU"),
        ("mode=replay", "does not exist"),
        ("known=absent.yaml", "absent.yaml"),
        ("plugins=no_such_module", "no_such_module"),
        ("limits.cases=10", "limits.cases"),
        ("ops=exp shapes=100000x100000", "limits.case_bytes"),
        ("ops=neg out=/dev/null/x", "cannot write"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(opdiff, arguments, words):
    run = opdiff(*arguments.split())
    run.refused(words)
    assert not list(run.folder.iterdir())


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
@pytest.mark.parametrize("backend", ["backend=gpu", "backend=CUDA", "baseline.backend=gpu", "backend=tpu"])
def test_a_backend_that_the_machine_lacks(opdiff, backend):
    run = opdiff(backend, "ops=neg", "cluster=local")
    run.refused("never falls back")
    assert not list(run.folder.iterdir())


def test_compare_needs_pytorch_and_jax_only_does_not(opdiff, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "opdiff.runners.torch_runner", raising=False)
    opdiff("ops=neg").refused("pip install")
    assert opdiff("ops=neg", "mode=jax-only", "seed=5").code == 0


@pytest.mark.parametrize(
    "typed",
    ["dtypes=bf16,fp32", "DTYPES=[BF16,FLOAT32]", "dtypes=[ bfloat16 , torch.float32 ]", "dtypes=[bf*,f*32]"],
)
def test_names_mean_what_people_mean(opdiff, typed):
    rows = opdiff("mode=JAX_ONLY", "ops=Exp", typed, "inputs=normal").rows
    assert {row["dtype"] for row in rows} == {"bfloat16", "float32"}


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def from_the_future(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99


def link_out(path):
    with h5py.File(path, "r+") as file:
        del file["heap"]
        file["heap"] = h5py.ExternalLink("other.h5", "/heap")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (truncate, "truncated"),
        (flip_a_bit, "damaged"),
        (from_the_future, "newer format"),
        (link_out, "links out of itself"),
        (lambda path: path.write_text("op,dtype\n"), "not an HDF5 file"),
        (lambda path: h5py.File(path, "w").close(), "did not write"),
    ],
)
def test_a_bad_dump_is_refused_and_nothing_changes(opdiff, spoil, words):
    run = opdiff("mode=jax-only", "ops=neg")
    spoil(run.dump)
    before = snapshot(run.folder)
    opdiff("mode=replay").refused(words, "dump.h5")
    assert snapshot(run.folder) == before


def test_help_names_every_key(opdiff):
    text, config = opdiff("--help").out, yaml.safe_load(opdiff("--show-config").out)
    for key, value in config.items():
        for name in (key, *(value if isinstance(value, dict) else ())):
            assert name in text or name == "name"
