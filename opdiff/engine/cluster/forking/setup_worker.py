"""The stub that Ray runs to start a worker, in place of its own script of this name.

It imports neither Ray nor the rest of opdiff, so that it starts at once.
"""

import argparse
import json
import os
import socket
import sys
from contextlib import suppress

SERVER_VARIABLE = "OPDIFF_FORK_SERVER"
"""In a slot's environment, the address of the server that forks its workers."""


def handed_over(command: list[str], variables: dict[str, str]) -> bool:
    """Whether the server has run the worker. If so, this returns when that worker has ended."""
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.connect(variables[SERVER_VARIABLE])
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(json.dumps([command, {**os.environ, **variables}]).encode() + b"\n")
        if server.recv(1):
            with suppress(OSError):
                server.recv(1)
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    for flag in ("-s", "-S"):  # Python's own, which Ray passes on.
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--language")
    options, command = parser.parse_known_args()
    variables = json.loads(options.context).get("env_vars", {})
    # The server ends if an import fails. A new process meets that error too, and reports it.
    if not (SERVER_VARIABLE in variables and handed_over(command, variables)):
        rays_own = os.path.join(os.path.dirname(command[0]), "setup_worker.py")
        os.execv(sys.executable, [sys.executable, rays_own, *sys.argv[1:]])


if __name__ == "__main__":
    main()
