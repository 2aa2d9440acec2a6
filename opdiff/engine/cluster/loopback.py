"""What keeps a Ray that opdiff starts on this machine.

Left alone, Ray listens on every interface, asks three clouds' metadata addresses who it is, and posts
usage reports. These settings lean on Ray's internals, so `tests/e2e/test_loopback.py` watches them.
"""

import ipaddress
import os
import secrets
import site
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from opdiff.engine.cluster.quick_start import TESTED_RAY
from opdiff.errors import Refusal


@cache
def variables() -> Mapping[str, str]:
    """Ray reads these when it is imported. All processes of a command need the same token."""
    return {
        # Despite its name it works on Linux too. A node address of 127.0.0.1 is not enough.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head posts one report even when statistics are off.
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        # Other users of this machine must not be able to submit code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Under `uv run`, Ray would upload the working folder.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def check_address(address: str) -> None:
    """`address` is the one that Ray would listen on. It is another if Ray no longer reads the variables."""
    # gRPC gives an IPv4 address in IPv6's form, which older Pythons do not see through.
    if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback:
        raise Refusal(
            f"this Ray would listen on {address}, and not on loopback alone. "
            f"Install ray=={TESTED_RAY}, or use cluster=attach or inline."
        )


def check_listeners(processes: Iterable[psutil.Process]) -> None:
    """A service of an untested Ray may listen everywhere although the node's address is on loopback."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN:
                    check_address(connection.laddr.ip)


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """Give a starting Ray this folder for its files, and as its home.

    Ray skips the metadata probe only if it finds a cluster file in its home.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    with environment({"HOME": str(folder), "RAY_TMPDIR": str(folder), "PYTHONUSERBASE": site.getuserbase()}):
        yield


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)
