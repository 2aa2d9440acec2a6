"""opdiff's own Ray neither listens nor calls beyond this machine."""

import ipaddress
import json
import subprocess
import sys

import pytest

from opdiff.engine.cluster.quick_start import is_tested_ray
from tests.runs import ROOT, Command

UNSHARE = ("unshare", "--net", "--map-root-user")
# In a network namespace with only loopback, the kernel counts each attempt to reach any other address.
OBSERVER = """
import contextlib, fcntl, json, socket, struct, subprocess, sys, time, psutil
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))

def unroutable():
    names, counts = (line.split() for line in open("/proc/net/snmp").readlines()[:2])
    return int(counts[names.index("OutNoRoutes")])

listening, commands, run = set(), set(), subprocess.Popen(sys.argv[1:])
while run.poll() is None:
    listening |= {one.laddr.ip for one in psutil.net_connections("tcp") if one.status == "LISTEN"}
    with contextlib.suppress(psutil.NoSuchProcess):
        commands |= {" ".join(one.cmdline()) for one in psutil.Process().children(recursive=True)}
    time.sleep(0.5)
calls = unroutable()
socket.socket().connect_ex(("192.0.2.1", 9))  # An address kept for documentation, to see the counter count.
seen = {"calls": calls, "control": unroutable() - calls, "listening": [*listening], "commands": [*commands]}
json.dump(seen, open("seen", "w"))
sys.exit(run.returncode)
"""
# Python imports this into each of Ray's services. Ray waits for its dashboard, even for one that is off.
DASHBOARD_LISTENS_EVERYWHERE = """
import socket, sys
if any(word.endswith("dashboard.py") for word in sys.orig_argv):
    listener = socket.create_server(("0.0.0.0", 0))
"""


def observe(folder, *arguments):
    """Run opdiff in a namespace with only loopback, and return the run and what the observer saw."""
    if subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespace")
    launcher = (*UNSHARE, sys.executable, "-c", OBSERVER)
    command = Command(folder, *arguments, launcher=launcher, environment={"PYTHONPATH": f"{folder}:{ROOT}"})
    run = command.finish()
    assert not command.survivors()
    return run, json.loads((folder / "seen").read_text())


def pretend_an_untested_ray(folder):
    (folder / "ray-99.0.0.dist-info").mkdir()
    (folder / "ray-99.0.0.dist-info/METADATA").write_text("Name: ray\nVersion: 99.0.0\n")


def assert_stays_on_loopback(folder, *, starts_plainly):
    run, seen = observe(folder, "ops=[exp2,add]")
    assert run.rows and all(line.startswith("opdiff: compare: ") for line in run.err.splitlines())
    assert seen["control"] > 0 and seen["calls"] == 0
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in seen["listening"]]
    assert addresses and all(address.is_loopback for address in addresses)
    commands = "\n".join(seen["commands"])
    assert ("log_monitor.py" in commands) == starts_plainly
    assert ("opdiff.engine.cluster.forking.server" in commands) != starts_plainly


def test_a_default_run_stays_on_loopback(tmp_path):
    assert_stays_on_loopback(tmp_path, starts_plainly=not is_tested_ray())


def test_an_untested_ray_starts_plainly_and_stays_on_loopback(tmp_path):
    pretend_an_untested_ray(tmp_path)
    assert_stays_on_loopback(tmp_path, starts_plainly=True)


def test_an_untested_ray_that_listens_everywhere_is_refused_and_ended(tmp_path):
    pretend_an_untested_ray(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(DASHBOARD_LISTENS_EVERYWHERE)
    run, _ = observe(tmp_path, "mode=jax-only", "ops=neg")
    run.refused("0.0.0.0", "loopback", "Install ray==")
