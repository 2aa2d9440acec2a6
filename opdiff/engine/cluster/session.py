"""A connection to Ray for all the jobs of one command. Ray is imported only once its variables are set."""

import logging
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from opdiff.engine.cluster import loopback
from opdiff.engine.cluster.attach import attached
from opdiff.engine.cluster.pool import InlinePool, OpenPool
from opdiff.engine.cluster.quick_start import quick_start
from opdiff.engine.cluster.variables import local_variables, ray_parent_folder
from opdiff.errors import Refusal
from opdiff.scratch import scratch_folder
from opdiff.settings import Backend, Cluster

_DEVICE_FILES = {"GPU": ("nvidiactl", "kfd", "dxg"), "TPU": ("accel[0-9]*", "vfio/[0-9]*")}
# Local workers read arrays from the disk, so only tables travel. Ray's default would claim 30% of the memory.
_OBJECT_STORE_BYTES = 1 << 28
_PATIENCE_SECONDS = 10


def has_local_device(resource: str) -> bool:
    patterns = _DEVICE_FILES.get(resource)
    return not patterns or any(any(Path("/dev").glob(pattern)) for pattern in patterns)


def check_local_devices(cluster: Cluster, backends: Iterable[Backend]) -> None:
    """Refuse at once what starting Ray would only confirm."""
    for backend in backends if cluster.name != "attach" else ():
        if not has_local_device(backend.resource):
            raise Refusal(
                f"this machine has no {backend.name} ({backend.resource}), and opdiff never falls back. "
                f"There is no /dev/{_DEVICE_FILES[backend.resource][0]}, so it has no such chip, its driver "
                "is not loaded, or this container was not given it. "
                "Choose backend=cpu, or cluster=attach for a Ray cluster that has one."
            )


@contextmanager
def open_session(cluster: Cluster, server: Path | None) -> Iterator[OpenPool]:
    if cluster.name == "inline":
        yield InlinePool
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    with (attached if cluster.name == "attach" else _embedded)(cluster) as worker_environment:
        from opdiff.engine.cluster.ray_pool import RayPool

        signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would exit with a code of its own.
        yield partial(RayPool, cluster=cluster, variables=worker_environment, server=server)


@contextmanager
def _embedded(cluster: Cluster) -> Iterator[dict[str, str]]:
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise Refusal(
            "Ray was imported before opdiff could keep it on loopback. Use cluster=attach or inline."
        )
    os.environ.update(loopback.variables())
    # Ray would add 15 to its workers' niceness, and on a busy machine they would hardly run.
    os.environ.setdefault("RAY_worker_niceness", "0")
    import ray

    loopback.check_address(ray.util.get_node_ip_address())
    with scratch_folder(ray_parent_folder()) as folder:
        not_ours = set(psutil.Process().children(recursive=True))
        try:
            with loopback.private_home(folder), quick_start() as private_options:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=cluster.workers,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    log_to_driver=False,
                    logging_level=logging.WARNING,
                    **private_options,
                )
            loopback.check_listeners(set(psutil.Process().children(recursive=True)) - not_ours)
            yield local_variables()
        finally:
            ours = set(psutil.Process().children(recursive=True)) - not_ours
            ray.shutdown()
            _end(ours)


def _end(processes: Collection[psutil.Process]) -> None:
    """Ray does not wait for its workers, and one in a kernel that hangs would outlive it."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
