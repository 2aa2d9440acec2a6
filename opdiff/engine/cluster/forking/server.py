"""The process that imports a worker's libraries once, and forks for each worker that Ray starts.

It computes nothing and opens no device, since the threads of JAX and PyTorch would not survive a fork.
"""

import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from opdiff.identity import build, programs_digest
from opdiff.loading import uncollected


def preload(modules: list[str]) -> None:
    # A fork runs the code that is imported here, so its cache keys must not follow a later edit.
    build()
    programs_digest()
    with uncollected():
        from opdiff.runners import options

        options.reset_variables()
        for module in modules:
            importlib.import_module(module)


def fork_for_each(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with its stub's connection. The server itself ends with the driver."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nothing waits for the forks.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        stub, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return stub
        stub.close()
    for worker in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    os._exit(0)


def become_worker(stub: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray ends a worker's whole process group.
    with suppress(OSError):  # As Ray does for the stub: if memory runs out, a worker goes before the driver.
        Path("/proc/self/oom_score_adj").write_text("1000")
    for target, descriptor in enumerate(socket.recv_fds(stub, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with stub.makefile("rb") as request:
        sys.argv, variables = json.loads(request.readline())
    os.environ.update(variables)
    stub.sendall(b"\n")
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    preload(sys.argv[2:])
    become_worker(fork_for_each(socket.socket(fileno=int(sys.argv[1]))))
