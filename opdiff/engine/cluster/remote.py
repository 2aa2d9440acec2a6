"""What runs on the nodes. Imports are late, so that a worker that only moves files never loads JAX."""

import atexit
import os
import pickle
import shutil
import socket
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

import ray

from opdiff.cache import prune
from opdiff.errors import Refusal
from opdiff.loading import uncollected
from opdiff.scratch import hold, remove_abandoned

PIECE_BYTES = 1 << 23
# Ray ends a worker that has been idle for a second, unless it owns an object. A new one costs many seconds.
_anchor: list[Any] = []


def _node_name() -> str:
    return f"{socket.gethostname()}/{ray.get_runtime_context().get_node_id()[:8]}"


def _scratch(folder: str) -> Path:
    """An absolute `folder` is the driver's own. Any other lies in the node's temporary folder."""
    return Path(tempfile.gettempdir(), folder)


def make_probe() -> Callable[[str, bytes], Any]:
    """A nested function travels by value, so it also runs where opdiff is missing or is another one."""

    def probe(expected_build: str, pickled_config: bytes) -> Any:
        import importlib

        try:
            build = importlib.import_module("opdiff.identity").build()
        except ImportError:
            build = "none"
        if build != expected_build:
            return build
        return importlib.import_module("opdiff.engine.cluster.remote").open_worker(pickled_config)

    return probe


def _stay_alive() -> None:
    _anchor[:] = _anchor or [ray.put(None)]


def open_worker(pickled_config: bytes) -> Any:
    _stay_alive()
    try:
        with uncollected():
            from opdiff.engine.worker.process import worker_for

            return worker_for(pickle.loads(pickled_config), _node_name()).profile
    except Refusal as refusal:
        return type(refusal)(f"on node {_node_name()}: {refusal}")


@cache
def _hold(folder: str) -> IO[bytes]:
    """For as long as this worker lives. A driver that was killed could not tidy its folder on this node."""
    mark = hold(_scratch(folder))
    remove_abandoned(_scratch(folder).parent)
    return mark


def run(attempt: Any, folder: str, name: str) -> Any:
    _stay_alive()
    _scratch(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.path.isabs(folder):
        _hold(folder)
    return attempt.run(_scratch(folder) / name, _node_name(), watched=True)


def examine(folder: str, name: str) -> Any:
    from opdiff.engine.worker.watch import take_evidence

    return take_evidence(_scratch(folder) / name)


def take_piece(path: Path, offset: int) -> bytes:
    """Return a piece of the file. One that is short is the last, and the file is then removed."""
    with path.open("rb") as file:
        file.seek(offset)
        piece = file.read(PIECE_BYTES)
    if len(piece) < PIECE_BYTES:
        path.unlink()
    return piece


def tidy(folder: str, cache_dir: str | None, cache_bytes: int) -> None:
    shutil.rmtree(_scratch(folder), ignore_errors=True)
    if cache_dir:
        prune(cache_dir, cache_bytes)


def retire() -> None:
    """End the worker. An idle one would keep its device, although Ray counts the device as free."""
    _anchor.clear()
    # Unloading JAX in good order takes seconds, in which the next job would find the device busy.
    atexit.register(os._exit, 0)
