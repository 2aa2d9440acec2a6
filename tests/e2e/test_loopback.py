"""opdiff's own Ray neither listens nor calls beyond this machine."""

import ipaddress
import json
import subprocess
import sys

import pytest

from tests.runs import Command

UNSHARE = ("unshare", "--net", "--map-root-user")
# In a network namespace with only loopback, the kernel counts each attempt to reach any other address.
OBSERVER = """
import fcntl, json, socket, struct, subprocess, sys, time, psutil
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))

def unroutable():
    names, counts = (line.split() for line in open("/proc/net/snmp").readlines()[:2])
    return int(counts[names.index("OutNoRoutes")])

listening, run = set(), subprocess.Popen(sys.argv[1:])
while run.poll() is None:
    listening |= {one.laddr.ip for one in psutil.net_connections("tcp") if one.status == "LISTEN"}
    time.sleep(0.5)
calls = unroutable()
socket.socket().connect_ex(("192.0.2.1", 9))  # An address kept for documentation, to see the counter count.
json.dump({"calls": calls, "control": unroutable() - calls, "listening": list(listening)}, open("seen", "w"))
sys.exit(run.returncode)
"""


def test_a_default_run_stays_on_loopback(tmp_path):
    if subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespace")
    command = Command(tmp_path, "ops=[exp2,add]", launcher=(*UNSHARE, sys.executable, "-c", OBSERVER))
    run = command.finish()
    assert run.rows and all(line.startswith("opdiff: compare: ") for line in run.err.splitlines())
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen["control"] > 0 and seen["calls"] == 0
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in seen["listening"]]
    assert addresses and all(address.is_loopback for address in addresses)
    assert not command.survivors()
