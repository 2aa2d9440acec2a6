"""What Ray runs in place of a worker's Python. It imports nothing of opdiff, so that it starts at once."""

import json
import os
import socket
import sys
from contextlib import suppress


def handed_over(address: str, arguments: list[str]) -> bool:
    """Whether the server has run the worker. This returns when that worker has ended."""
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.connect(address)
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        if server.recv(1):
            with suppress(OSError):
                server.recv(1)
            return True
    return False


if __name__ == "__main__" and not handed_over(sys.argv[1], sys.argv[2:]):
    # The server ends if an import fails. A worker of its own meets that error too, and reports it.
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
