"""What makes a model's run faster or smaller changes none of its numbers."""

import errno
import sys
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax

from opdiff.engine.cluster.retry import after_death
from opdiff.engine.worker.task import Attempt
from opdiff.engine.worker.watch import Watch, take_evidence
from opdiff.errors import Poisoned
from opdiff.graph.jax.op import EquationOp
from opdiff.runners import jax_export
from opdiff.store import Dump

SOURCE = """import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
own = Primitive("own")
own.def_abstract_eval(lambda x: x)
mlir.register_lowering(own, mlir.lower_fun(lambda x: x * {factor}, multiple_results=False))
HELD = np.full(3, {held}, "f")
def make():
    return (lambda x, y: own.bind({used}) + HELD), (np.full(3, {weight}, "f"), np.full(3, 5, "f"))
"""
PLAIN = {"factor": 2, "held": 1, "used": "x", "weight": 3}


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def cache_misses():
    events = []

    def note(event, **_):
        events.extend([event] if event.endswith("/cache_misses") else [])

    jax.monitoring.register_event_listener(note)
    yield events
    jax.monitoring.unregister_event_listener(note)


def stored(run):
    """The inputs, the outputs of the export and of the user's program, and the references of each case."""
    assert run.code == 0, run.err
    with Dump(run.dump) as dump:
        return {
            one.case.id: [
                [array.tobytes() for array in arrays]
                for arrays in (one.inputs, one.outcome.outputs, one.equation.live, one.equation.references)
            ]
            for one in dump.records(dump.entries())
        }


def test_the_cache_serves_the_same_model_and_no_other(opdiff, tmp_path, cache_misses):
    def recorded(**changes):
        (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN | changes))
        cache_misses.clear()
        return stored(opdiff("mode=record", "model=net.py:make", "cache_dir=cache"))

    cold = recorded()
    assert cache_misses
    assert recorded() == cold and not cache_misses
    for changes, result in [({"factor": 4}, 13), ({"held": 2}, 8), ({"used": "y"}, 11), ({"weight": 4}, 9)]:
        *_, (_, exported, live, _) = recorded(**changes).values()
        assert exported == live == [np.full(3, result, "f").tobytes()]
    for file in (tmp_path / "cache").glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert recorded() == cold and cache_misses


def test_threads_and_spilling_change_no_bit_and_a_replay_gives_those_of_the_dump(
    opdiff, tmp_path, monkeypatch
):
    (tmp_path / "net.py").write_text(
        "import jax, numpy as np\n"
        "def make():\n"
        "    table = np.random.default_rng(0).standard_normal((2100, 128), 'f')\n"
        "    return jax.grad(lambda w: (w[np.int32([5, 5])] @ w.T).sum()), (table,)\n"
    )
    record = "mode=record", "model=net.py:make"
    plain = stored(opdiff(*record, "cluster.workers=1"))
    monkeypatch.setattr("opdiff.graph.spill._MOST_IN_MEMORY", 0)
    assert stored(opdiff(*record, "cluster.workers=3")) == plain
    assert {row["status"] for row in opdiff("mode=replay", "trust_programs=true").rows} == {"exact"}


def test_an_export_stands_for_a_program_only_if_they_are_the_same_text():
    x = np.ones((2, 2), "f")

    def is_program(exported, lowered):
        artifact, _ = jax_export.export_or_reason(exported, [x, x])
        return jax_export.is_program(artifact.tobytes(), jax.jit(lowered).lower(x, x).as_text())

    assert is_program(lax.sub, lax.sub)
    assert not is_program(lax.sub, lambda x, y: lax.sub(y, x))
    assert not is_program(lax.sub, lax.add)
    assert not is_program(lax.dot, lax.dot)  # Each platform has a branch of its own.


def test_a_kernel_that_gives_other_bits_the_second_time_is_unstable(opdiff, tmp_path, monkeypatch):
    run, calls = EquationOp.real, []

    def drifting(self, operands):
        calls.append(self.name)
        outputs = run(self, operands)
        return [np.nextafter(outputs[0], 9)] if calls.count("own") == 2 and calls[-1] == "own" else outputs

    monkeypatch.setattr(EquationOp, "real", drifting)
    (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN))
    assert opdiff("mode=accuracy", "model=net.py:make").verdicts == {("own", "unstable", "subject")}


def test_a_filter_narrows_the_rows_and_the_dump(opdiff, tmp_path):
    (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN))
    run = opdiff("mode=record", "model=net.py:make", "ops=add")
    assert [row["case_id"] for row in run.rows] == list(stored(run)) and len(run.rows) == 1


def test_equations_that_differ_only_in_their_context_share_no_program(opdiff, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax\n"
        "def drawn(key, partitionable):\n"
        "    with jax.threefry_partitionable(partitionable):\n"
        "        return jax.random.bits(key, (6,)).astype('f')\n"
        "def make():\n"
        "    return (lambda key: (drawn(key, False), drawn(key, True))), (jax.random.key(0),)\n"
    )
    assert not opdiff("mode=accuracy", "model=net.py:make").findings


@pytest.mark.parametrize(
    "call",
    [
        "jax.lax.custom_linear_solve(lambda v: v, x, lambda _, b: host(b))",
        "jax.shard_map(host, mesh=jax.sharding.Mesh(jax.devices()[:1], 'a'), in_specs=P(), out_specs=P())(x)",
    ],
)
def test_a_callback_inside_another_equation_is_not_taken_for_an_unstable_kernel(opdiff, tmp_path, call):
    (tmp_path / "net.py").write_text(
        "import itertools, jax, numpy as np\n"
        "P, calls = jax.sharding.PartitionSpec, itertools.count()\n"
        "def drifting(x):\n"
        "    return (np.asarray(x) + next(calls) * 2e-7).astype('f')\n"
        "def host(x):\n"
        "    return jax.pure_callback(drifting, jax.ShapeDtypeStruct(x.shape, x.dtype), x)\n"
        f"def make():\n    return (lambda x: {call}), (np.ones(3, 'f'),)\n"
    )
    assert "unstable" not in {cause for _, cause, _ in opdiff("mode=accuracy", "model=net.py:make").verdicts}


def test_an_option_that_the_model_sets_for_the_compiler_does_not_reach_its_exports(opdiff, tmp_path):
    (tmp_path / "net.py").write_text(
        "import jax, numpy as np\n"
        "def make():\n"
        "    jax.config.update('jax_disable_most_optimizations', True)\n"
        "    x, y = np.random.default_rng(0).standard_normal((2, 4000), 'f')\n"
        "    return (lambda x, y: jax.numpy.tanh(x * y + x) / 3 + (x * y).sum()), (x, y)\n"
    )
    assert opdiff("mode=record", "model=net.py:make", "cluster.workers=2").code == 0
    assert {row["status"] for row in opdiff("mode=replay", "trust_programs=true").rows} == {"exact"}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), Poisoned("lost")])
def test_a_full_disk_or_a_lost_device_is_not_blamed_on_the_model(opdiff, tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("opdiff.store.ShardWriter.add", fail)
    (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN))
    run = opdiff("mode=record", "model=net.py:make")
    assert run.code == 3 and "not finished" in run.err


def test_cached_programs_that_do_not_fit_on_the_disk_are_compiled_again(opdiff, tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN))
    command = "mode=record", "model=net.py:make", "cache_dir=cache"
    cold, write = stored(opdiff(*command)), Path.write_bytes

    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert stored(opdiff(*command)) == cold


def test_a_second_run_that_kills_its_worker_is_left_out_of_the_next_attempt(opdiff, tmp_path, monkeypatch):
    runs, attempt = [], Attempt.run

    def dying(self, operands, run=EquationOp.real):
        runs.append(self.name)
        if runs == ["own", "own"]:
            raise KeyboardInterrupt
        return run(self, operands)

    def retried(self, stem, node, watched):
        calls = []
        monkeypatch.setattr(Watch, "running", lambda _, *call: nullcontext(calls.append(call)))
        with pytest.raises(KeyboardInterrupt):
            attempt(self, stem, node, watched)
        case_id, stage, _ = calls[-1]
        stem.with_suffix(".mark").write_text(f"{stage}\n{case_id}")
        stem.with_suffix(".trace").write_text("Fatal Python error: Segmentation fault")
        return attempt(after_death(self, take_evidence(stem), 2), stem, node, watched)

    monkeypatch.setattr(EquationOp, "real", dying)
    monkeypatch.setattr(
        Attempt, "run", lambda self, *rest, watched: (attempt if runs else retried)(self, *rest, watched)
    )
    (tmp_path / "net.py").write_text(SOURCE.format(**PLAIN))
    assert opdiff("mode=accuracy", "model=net.py:make").verdicts == {("own", "crash", "subject")}
