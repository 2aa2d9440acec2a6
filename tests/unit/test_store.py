import hashlib
import json
import pickle
import random
import weakref
from dataclasses import replace

import h5py
import numpy as np
import pytest

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES
from opdiff.judge.verdict import Status
from opdiff.store.excerpt import Excerpt
from opdiff.store.hdf5 import Unreadable
from opdiff.store.merge import install, merge
from opdiff.store.reader import Dump
from opdiff.store.record import Outcome, Record, Site
from opdiff.store.writer import ShardWriter

SITE = Site("jax:cpu:jit", "a cpu", "CPU", "a node")


def record(op, dtype="float32", shape=(1, 5), seed=0):
    format_ = DTYPES[dtype].numpy
    size = int(np.prod(shape)) * format_.itemsize
    x, y = (
        np.frombuffer(random.Random(one).randbytes(size), format_).reshape(shape) for one in (-1, seed + 2)
    )
    case = Case(op, "default", dtype, "5", "wide")
    return Record(case, "basic", "{}", 1, SITE, (x,), Outcome(Status.RECORDED, (y,)))


def write(path, records):
    with ShardWriter(path.parent) as shard:
        for one in records:
            shard.add(one)
        shard.write(path, {"seed": 1}, b"results")
    return path


def bits(records):
    return [
        (one.case, one.site, [(a.dtype, a.shape, a.tobytes()) for a in one.inputs + one.outcome.outputs])
        for one in records
    ]


def read(path):
    with Dump(path) as dump:
        dump.verify()
        return bits(dump.records(dump.entries())), dump.provenance


@pytest.fixture
def dump(tmp_path):
    merge(
        [write(tmp_path / "shard.h5", [record("a"), record("b", seed=1)])], tmp_path / "dump.h5", {"seed": 1}
    )
    return tmp_path / "dump.h5"


def test_every_dtype_and_shape_keeps_its_bits(tmp_path):
    groups = [[record("a", dtype, shape) for dtype in DTYPES] for shape in [(1,), (1, 0), (3, 2, 7)]]
    shards = [write(tmp_path / f"{at}.h5", group) for at, group in enumerate([*groups, []])]
    merge(shards, tmp_path / "dump.h5", {"note": "é" * 70_000})
    assert read(tmp_path / "dump.h5") == (
        bits(one for group in groups for one in group),
        {"note": "é" * 70_000},
    )


def test_equal_arrays_are_stored_once_across_shards(tmp_path):
    shards = [write(tmp_path / f"{seed}.h5", [record(f"op{seed}", seed=seed)]) for seed in range(3)]
    merge(shards, tmp_path / "dump.h5", {})
    with Dump(tmp_path / "dump.h5") as merged:
        assert merged.blobs["size"].tolist() == [20] * 4


def with_input(array):
    return replace(record("a"), inputs=(array,))


def test_arrays_larger_than_any_buffer_keep_their_bits_in_any_layout(tmp_path):
    weights = np.random.default_rng(0).integers(0, 2**32, (1, 3001, 3000), np.uint32).view(np.float32)
    views = weights, weights.transpose(0, 2, 1), np.broadcast_to(weights[:, :1], (1, 99, 3000))
    records = [record("first"), *map(with_input, views), record("last", seed=1)]
    merge([write(tmp_path / "shard.h5", records)], tmp_path / "dump.h5", {})
    assert read(tmp_path / "dump.h5")[0] == bits(records)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dump.h5", "shard.h5"]

    whole = bytearray((tmp_path / "shard.h5").read_bytes())
    whole[whole.index(weights[0, -1].tobytes())] ^= 1
    (tmp_path / "shard.h5").write_bytes(whole)
    with pytest.raises(Unreadable, match="checksum"):
        merge([tmp_path / "shard.h5"], tmp_path / "other.h5", {})
    with pytest.raises(Unreadable, match="checksum"):
        Excerpt.of_shard(tmp_path / "shard.h5").records()


def test_a_writer_lets_go_of_arrays_and_tells_them_from_those_that_reuse_their_address(tmp_path):
    with ShardWriter(tmp_path) as shard:
        for value in range(50):
            array = np.full((1, 5), value, np.float32)
            shard.add(with_input(array))
            watcher = weakref.ref(array)
            del array
            assert watcher() is None
        shard.write(tmp_path / "shard.h5", {}, b"")
    stored = Excerpt.of_shard(tmp_path / "shard.h5").records()
    assert [one.inputs[0][0, 0] for one in stored] == list(range(50))


def test_an_excerpt_outlasts_its_dumps_name_and_once_loaded_the_dump_itself(dump):
    expected, _ = read(dump)
    with Dump(dump) as opened:
        excerpt = Excerpt.of_open(opened, opened.entries())
        write(dump.with_name("other.h5"), [record("c", seed=7)]).replace(dump)
        assert bits(excerpt.records()) == expected
        travelled = pickle.dumps(excerpt.loaded())
    records = pickle.loads(travelled).records()
    assert bits(records) == expected and not records[0].inputs[0].flags.writeable


def test_no_flipped_bit_changes_what_is_read(dump):
    whole, expected, refused = dump.read_bytes(), read(dump), 0
    chance = random.Random(0)
    for at in range(0, len(whole), 3):
        spoiled = bytearray(whole)
        spoiled[at] ^= 1 << chance.randrange(8)
        dump.write_bytes(spoiled)
        try:
            assert read(dump) == expected, "only padding may change unnoticed"
        except Unreadable:
            refused += 1
    assert refused > 500


def replace_section(path, name, data):
    with h5py.File(path, "r+") as file:
        del file[name]
        file.create_dataset(name, data=data).attrs["sha256"] = np.bytes_(hashlib.sha256(data).hexdigest())


@pytest.mark.parametrize(
    "change", [{"shape": [1, 10**12]}, {"shape": [-1, -5]}, {"blob": 99}, {"dtype": "object"}, {"shape": "x"}]
)
def test_an_index_that_claims_too_much_is_refused(dump, change):
    with h5py.File(dump) as file:
        line = json.loads(file["index"][()].tobytes().splitlines()[0])
    line["inputs"][0] |= change
    replace_section(dump, "index", np.frombuffer(json.dumps(line).encode(), np.uint8))
    with pytest.raises(Unreadable, match="damaged"):
        read(dump)


def test_blobs_that_claim_too_much_are_refused(dump):
    with h5py.File(dump) as file:
        blobs = file["blobs"][()]
    blobs["size"][-1] = 2**50
    replace_section(dump, "blobs", blobs)
    with pytest.raises(Unreadable, match="more than the file holds"):
        Dump(dump)


def virtual(file):
    layout = h5py.VirtualLayout((60,), np.uint8)
    layout[:] = h5py.VirtualSource("other.h5", "heap", (60,))
    file.create_virtual_dataset("heap", layout)


@pytest.mark.parametrize(
    ("make_heap", "words"),
    [
        (virtual, "links out"),
        (
            lambda file: file.create_dataset("heap", (60,), np.uint8, external=[("other.bin", 0, 60)]),
            "links out",
        ),
        (lambda file: file.__setitem__("heap", h5py.SoftLink("/index")), "links out"),
        (
            lambda file: file.create_dataset("heap", (2**50,), np.uint8, chunks=(64,)),
            "more than the file holds",
        ),
    ],
)
def test_a_heap_that_is_not_in_the_file_is_refused(dump, make_heap, words):
    with h5py.File(dump, "r+") as file:
        del file["heap"]
        make_heap(file)
    with pytest.raises(Unreadable, match=words):
        Dump(dump)


def test_a_link_whose_name_is_not_text_is_refused(dump):
    with h5py.File(dump, "r+") as file:
        file.create_group(b"\xff")
    with pytest.raises(Unreadable, match="damaged"):
        Dump(dump)


def test_install_keeps_the_dump_that_it_replaces(tmp_path):
    (tmp_path / "inbox").mkdir()
    for text in "abc":
        (tmp_path / "inbox/new").write_text(text)
        install(tmp_path / "inbox/new", tmp_path)
    assert [(tmp_path / name).read_text() for name in ("dump.h5", "dump.previous.h5")] == ["c", "b"]
