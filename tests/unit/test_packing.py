"""A model's large arrays, stored as differences."""

import hashlib
import json
from dataclasses import replace

import h5py
import numpy as np
import pytest

from opdiff.cases import DTYPES, Case, identical
from opdiff.judge import Status
from opdiff.store import NOWHERE, Dump, Outcome, Record, ShardWriter
from opdiff.store.hdf5 import Unreadable
from opdiff.store.merge import merge
from opdiff.store.record import Equation


def write(path, arrays, is_disposable=False):
    with ShardWriter(path.parent) as shard:
        shard.is_disposable = is_disposable
        for at, array in enumerate(arrays):
            case, outcome = Case(f"op{at}", "default", "bool", "5", "all"), Outcome(Status.RECORDED)
            record = Record(case, "model", "{}", 1, NOWHERE, (array[None],), outcome)
            shard.add(replace(record, equation=Equation("{}", None, ())))
        shard.write(path, {}, b"what a dump must not hold")
    return path


def read(path):
    with Dump(path) as dump:
        dump.verify()
        return [one.inputs[0][0] for one in dump.records(dump.entries())]


def relatives(dtype):
    """Of random bits, and so with every kind of NaN."""
    format_ = DTYPES[dtype].numpy
    weights = np.random.default_rng(0).integers(0, 256, (700, 800 * format_.itemsize), np.uint8).view(format_)
    turned = np.ascontiguousarray(weights.T)
    nudged, scattered = turned.copy(), np.zeros_like(weights)
    nudged.view(np.uint8)[::7, ::5] ^= 1
    scattered[3] = weights[3]
    return [weights, turned, nudged, scattered, nudged.reshape(-1), weights.view(np.uint8)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_relatives_of_an_array_keep_their_bits_and_take_little_room(tmp_path, dtype):
    arrays = relatives(dtype)
    merge([write(tmp_path / "shard.h5", arrays)], tmp_path / "dump.h5", {})
    assert all(identical(*pair) for pair in zip(read(tmp_path / "dump.h5"), arrays, strict=True))
    assert (tmp_path / "dump.h5").stat().st_size < 1.1 * arrays[0].nbytes
    with h5py.File(tmp_path / "dump.h5") as file:
        assert file.attrs["format_version"] == 3


def test_a_dump_of_some_cases_has_their_bases_and_no_other_array(tmp_path):
    arrays = [np.random.default_rng(1).random(1 << 18), *relatives("float32")]
    merge([write(tmp_path / "shard.h5", arrays)], tmp_path / "dump.h5", {}, {"op3/default/bool/5/all"})
    (only,) = read(tmp_path / "dump.h5")
    assert identical(only, arrays[3]) and (tmp_path / "dump.h5").stat().st_size < 1.1 * only.nbytes


def test_an_array_at_the_address_of_a_freed_one_is_not_taken_for_it(tmp_path):
    write(tmp_path / "shard.h5", (np.full(1 << 18, value, np.float32) for value in range(6)))
    assert [one[-1] for one in read(tmp_path / "shard.h5")] == list(range(6))


def test_a_large_shard_becomes_the_dump_without_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr("opdiff.store.writer._MOST_IN_MEMORY", 1 << 20)
    monkeypatch.setattr("opdiff.store.merge._MOST_COPIED", 1 << 20)
    arrays = relatives("float32")
    merge(
        [write(tmp_path / "shard.h5", arrays, is_disposable=True)], dump := tmp_path / "dump.h5", {"seed": 7}
    )
    assert all(identical(*pair) for pair in zip(read(dump), arrays, strict=True))
    assert list(tmp_path.iterdir()) == [dump] and b"must not hold" not in dump.read_bytes()
    with Dump(dump) as opened:
        assert opened.provenance == {"seed": 7}


@pytest.mark.parametrize(
    "change",
    [
        {"axes": [0, 1, 1]},
        {"packed": 0},
        {"packed": 99},
        {"dtype": "int32"},
        {"base": {"packed": 1, "dtype": "float32", "shape": [1, 7, 800]}, "shape": [1, 800, 7]},
        {"base": {"packed": 1, "dtype": "float32", "shape": [1, 701, 800]}, "shape": [1, 800, 701]},
    ],
)
def test_an_index_that_does_not_fit_its_packed_array_is_refused(tmp_path, change):
    path = write(tmp_path / "shard.h5", relatives("float32")[:2])
    with h5py.File(path, "r+") as file:
        line = json.loads(file["index"][()].tobytes().splitlines()[1])
        line["inputs"][0] |= change
        del file["index"]
        file["index"] = np.frombuffer(text := json.dumps(line).encode(), np.uint8)
        file["index"].attrs["sha256"] = np.bytes_(hashlib.sha256(text).hexdigest())
    with pytest.raises(Unreadable, match="damaged"):
        read(path)
