"""No shortcut may change a bit."""

import os

import jax
import numpy as np
import pytest

from opdiff.cache import Content, cache_folder, prune
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.executables import Executables
from opdiff.store.reader import Dump
from tests.runs import Command

SELECTION = ("mode=jax-only", "ops=[exp2,erf,div,tanh,reduce_sum,dot]", "dtypes=[f32,bf16,f64]")
COMPILED = "/jax/core/compile/backend_compile_duration"


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * (event == COMPILED))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def recorded(run):
    with Dump(run.dump) as dump:
        return dump.records(dump.entries())


def bits(records):
    return {record.case.id: [array.tobytes() for array in record.outcome.outputs] for record in records}


def test_cold_threaded_and_cached_runs_have_the_bits_of_a_plain_jit(opdiff, compilations, tmp_path):
    cold = recorded(opdiff(*SELECTION, "cache_dir=cache", "backend.compile_threads=3"))
    assert len(compilations) == len({record.case.program for record in cold}), "one compilation per program"
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/xla-*/*")}
    warm = recorded(opdiff(*SELECTION, "cache_dir=cache"))
    assert stored and {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/xla-*/*")} == stored
    assert bits(warm) == bits(cold) and len(compilations) == len(stored)

    opdiff("mode=jax-only", "ops=neg", "cache_dir=null")
    plain = {}
    for record in cold:
        case, op = record.case, BUILT_IN[record.case.op]
        function = plain.setdefault(case.program, jax.jit(op.bind(op.jax, case)))
        with jax.enable_x64(case.dtype_name == "float64"):
            outputs = [function(*draw) for draw in zip(*record.inputs, strict=True)]
        assert np.stack(outputs).tobytes() == record.outcome.outputs[0].tobytes(), case.id


def test_a_new_process_runs_a_cached_program_that_calls_lapack(opdiff, tmp_path):
    choice = ("mode=jax-only", "cases=cholesky/default/float32/3x7x7/normal", "cache_dir=cache")
    cold = bits(recorded(opdiff(*choice)))
    warm = Command(tmp_path, "cluster=inline", *choice).finish()
    assert warm.code == 0 and bits(recorded(warm)) == cold and len([*tmp_path.glob("cache/xla-*/*")]) == 1


def test_a_damaged_program_is_compiled_again(opdiff, tmp_path):
    choice = ("mode=jax-only", "ops=exp2", "dtypes=f32", "cache_dir=cache")
    cold = bits(recorded(opdiff(*choice)))
    for path in tmp_path.glob("cache/xla-*/*"):
        path.write_bytes(path.read_bytes().replace(b"exp", b"log"))
    assert bits(recorded(opdiff(*choice))) == cold


def test_a_jax_option_gets_another_program(opdiff, tmp_path):
    opdiff("mode=jax-only", "cases=neg/default/float32/7/normal", "cache_dir=cache")
    with jax.numpy_dtype_promotion("strict"):
        opdiff("mode=jax-only", "cases=neg/default/float32/7/normal", "cache_dir=cache")
    assert len([*tmp_path.glob("cache/xla-*/*")]) == 2


def test_other_flags_get_another_cache(opdiff, monkeypatch, tmp_path):
    opdiff("mode=jax-only", "ops=neg", "cache_dir=cache")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    opdiff("mode=jax-only", "ops=neg", "cache_dir=cache")
    assert len([folder for folder in tmp_path.glob("cache/xla-*") if any(folder.iterdir())]) == 2


def test_pruning_keeps_the_newest_programs_and_other_files(tmp_path):
    folder = cache_folder(str(tmp_path), Content.PROGRAMS, {})
    folder.mkdir()
    for age, path in enumerate([folder / "new-cache", folder / "old-cache", tmp_path / "notes-cache"]):
        path.write_bytes(os.urandom(1 << 16))
        os.utime(path, (1000 - age, 1000 - age))
    prune(str(tmp_path), 200_000)
    assert len([*tmp_path.rglob("*-cache")]) == 3
    prune(str(tmp_path), 100_000)
    assert sorted(path.name for path in tmp_path.rglob("*-cache")) == ["new-cache", "notes-cache"]

    prune(str(tmp_path), 100_000)
    (folder / "newest-cache").write_bytes(os.urandom(1 << 16))
    os.utime(folder, (2000, 2000))  # Within one tick of the clock, the folder would look unchanged.
    prune(str(tmp_path), 100_000)
    assert [path.name for path in folder.iterdir()] == ["newest-cache"]


def test_programs_that_differ_only_in_a_large_constant_share_no_entry(tmp_path):
    for table in np.arange(8192, dtype=np.float32).reshape(2, -1):
        compiled = Executables(tmp_path).compiled(
            lambda table=table: jax.jit(lambda x: x + table).lower(np.float32(0))
        )
        assert np.array_equal(compiled(np.float32(0)), table)
