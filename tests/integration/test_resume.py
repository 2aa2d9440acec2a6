import resource
from contextlib import contextmanager

import pytest

from tests.runs import PLANTED, dump_arrays

SWEEP = (PLANTED, "mode=jax-only", "ops=healthy", "shapes=[8192,8191,8190,8189,8188,8187]", "cache_dir=null")


@contextmanager
def no_file_larger_than(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture
def stopped(opdiff):
    """A run whose shards fit on the disk, but whose dump does not."""
    whole = opdiff(*SWEEP)
    old, arrays = whole.dump.read_bytes(), dump_arrays(whole.dump)
    with no_file_larger_than(len(old) - 10_000):
        run = opdiff(*SWEEP)
    return run, old, arrays


def test_a_full_disk_keeps_the_old_dump_and_the_finished_cases(opdiff, stopped):
    run, old, arrays = stopped
    assert run.code == 3 and "File too large" in run.err and "Traceback" not in run.err
    assert run.dump.read_bytes() == old
    again = opdiff(*SWEEP)
    assert f"going on from {len(arrays)} finished cases" in again.err
    assert dump_arrays(again.dump) == arrays


def test_a_damaged_shard_is_run_again(opdiff, stopped):
    run, _, arrays = stopped
    shard = min(run.folder.glob("output/dumps/unfinished/*/*.h5"))
    shard.write_bytes(shard.read_bytes()[:-1])
    again = opdiff(*SWEEP)
    assert "going on from" in again.err and f"from {len(arrays)} " not in again.err
    assert dump_arrays(again.dump) == arrays


def test_shards_of_other_settings_or_flags_are_not_used(opdiff, stopped, monkeypatch):
    assert "going on" not in opdiff(*SWEEP, "seed=1").err
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    again = opdiff(*SWEEP)
    assert "going on" not in again.err and dump_arrays(again.dump) == stopped[2]


def test_a_run_that_stops_after_merging_its_one_large_shard_still_has_it(opdiff, monkeypatch):
    command = "mode=jax-only", "cases=exp2/default/float32/4099/uniform"
    monkeypatch.setattr("opdiff.store.merge._MOST_COPIED", 0)
    with monkeypatch.context() as patch:
        patch.setattr("opdiff.engine.sweep.run.install", interrupt)
        assert opdiff(*command).code == 3
    assert "going on from 1 finished" in opdiff(*command).err


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_that_stops_after_its_merge_ends_with_its_own_dump(opdiff, monkeypatch, is_replaced):
    other, own = "abs/default/float32/7/normal", "neg/default/float32/7/normal"
    opdiff("mode=jax-only", f"cases={other}")
    with monkeypatch.context() as patch:
        patch.setattr("opdiff.engine.sweep.run.investigate", interrupt)
        assert opdiff("mode=jax-only", f"cases={own}").code == 3
    if is_replaced:
        opdiff("mode=jax-only", f"cases={other}")
    dump = opdiff("mode=jax-only", f"cases={own}").dump
    assert list(dump_arrays(dump)) == [own]
    assert list(dump_arrays(dump.with_name("dump.previous.h5"))) == [other]
