"""A cache folder that is full, read-only or shared with other files."""

import errno
from pathlib import Path

import pytest

from opdiff.cache import Content, cache_folder, entry_path, prune, write_checked


def failing(number):
    def fail(*_, **__):
        raise OSError(number, "refused")

    return fail


@pytest.fixture
def entry(tmp_path):
    path = entry_path(cache_folder(str(tmp_path), Content.VERDICTS, {}), "key")
    write_checked(path, b"answer")
    return path


def test_a_write_that_fails_leaves_no_draft(entry, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", lambda path, _: (path.touch(), failing(errno.ENOSPC)()))
    with pytest.raises(OSError, match="refused"):
        write_checked(entry, b"another")
    assert list(entry.parent.iterdir()) == [entry]


@pytest.mark.parametrize("call", ["unlink", "stat"])
def test_a_cache_that_cannot_be_pruned_does_not_fail_the_run(tmp_path, entry, monkeypatch, call):
    with monkeypatch.context() as patch:
        patch.setattr(Path, call, failing(errno.EACCES))
        prune(str(tmp_path), 0)
    assert entry.exists()


def test_pruning_leaves_the_users_own_folders(tmp_path, entry):
    (theirs := tmp_path / "index-of-papers" / "search-cache").parent.mkdir()
    theirs.write_text("mine")
    prune(str(tmp_path), 0)
    assert theirs.exists() and not entry.exists()
