"""Joining a cluster that is already running, or saying why that cannot be done."""

import json
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from urllib.parse import urlsplit

from packaging.version import Version

from opdiff.errors import Refusal, first_line
from opdiff.runners import options
from opdiff.settings import Cluster

_PATIENCE_SECONDS = 10
# An earlier driver asks such a head for a key that it lacks, and fails before it compares versions.
_NEW_HEAD = Version("2.55")


@contextmanager
def attached(cluster: Cluster) -> Iterator[dict[str, str]]:
    address = cluster.address or ""
    _check_reachable(address)
    import ray

    try:
        try:
            _connect(address)
        except Exception as error:
            raise Refusal(f"cannot attach to Ray at {address}: {_reason(error)}") from error
        yield options.honoured()
    finally:
        ray.shutdown()


def _connect(address: str) -> None:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.WARNING)
    except ConnectionError:
        if Version(version("ray")) < _NEW_HEAD:
            _compare_versions()
        raise


def _compare_versions() -> None:
    """Raise Ray's own error if the versions differ. These private names are in all of 2.52 to 2.54."""
    from ray._private.utils import check_version_info
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    head = internal_kv_get_gcs_client()
    if theirs := head and head.internal_kv_get(b"CLUSTER_METADATA", b"cluster", timeout=_PATIENCE_SECONDS):
        check_version_info(json.loads(theirs), "this node")


def _reason(error: Exception) -> str:
    sides = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(sides) != 2:
        return first_line(error)
    theirs, ours = (f"Ray {ray} on Python {python}" for ray, python in sides)
    return (
        f"the cluster has {theirs}, and this command has {ours}. Install opdiff with the cluster's versions."
    )


def _check_reachable(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.port:
            raise ValueError(
                "it must be auto or the head's host:port; for a dashboard URL use `ray job submit`"
            )
        socket.create_connection((parts.hostname, parts.port), _PATIENCE_SECONDS).close()
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot attach to Ray at {address}: {error}") from error
