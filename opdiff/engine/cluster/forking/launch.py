"""Starting the fork server. This imports little, so that the server's imports overlap the driver's."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opdiff.engine.cluster import loopback
from opdiff.engine.cluster.quick_start import is_tested_ray
from opdiff.engine.cluster.variables import local_variables, ray_parent_folder, slot_variables
from opdiff.scratch import scratch_folder
from opdiff.settings import Backend, Mode, RunnerSpec, Settings

# Between them, these import Ray, every task and every kind of case.
_MODULES = ("opdiff.engine.cluster.remote", "opdiff.engine.plan.workload", "opdiff.engine.investigate.task")
_TORCH = "opdiff.runners.torch_runner"


def can_be_forked(backend: Backend) -> bool:
    """Libraries read their platform and their number of threads when they are imported."""
    return (backend.resource, backend.platform, backend.chips) == ("CPU", "cpu", 1)


@contextmanager
def fork_server(points: Sequence[Settings]) -> Iterator[Path | None]:
    """Yields its address, or None if no worker can be forked or if this Ray would not run the stub."""
    runners = [
        runner
        for settings in points
        if settings.cluster.name == "local" and settings.mode is not Mode.REPORT
        for runner in (settings.subject, settings.baseline)
        if runner and can_be_forked(runner.backend)
    ]
    # A plugin may set variables that the libraries of a new process would read.
    if not runners or any(settings.plugins for settings in points) or not is_tested_ray():
        yield None
        return
    modules = [*_MODULES, *([_TORCH] if any(runner.framework == "torch" for runner in runners) else [])]
    # Only this user can enter the folder.
    with scratch_folder(ray_parent_folder()) as folder, _started(folder / "fork", modules) as process:
        try:
            yield folder / "fork"
        finally:
            process.kill()


def _started(address: Path, modules: Sequence[str]) -> "subprocess.Popen[bytes]":
    # Ray gives a task one thread for each core that it holds, unless the user has set this.
    variables = {"OMP_NUM_THREADS": "1", **os.environ, **loopback.variables()}
    variables |= local_variables() | slot_variables(RunnerSpec())
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)  # Already, so that a stub can wait for the imports to end.
        return subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "opdiff.engine.cluster.forking.server",
                str(listener.fileno()),
                *modules,
            ],
            env=variables,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the driver.
        )
