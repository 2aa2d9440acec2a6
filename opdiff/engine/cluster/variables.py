"""The environment of a worker process."""

import os
import sys
from pathlib import Path

from opdiff.runners.variables import environment
from opdiff.settings import RunnerSpec

# Otherwise glibc hands each large temporary array back to the system, and pays for its pages again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
# Without bounds, libtpu locks the whole host. Ray sets them for one or two chips, but not for half of eight.
_FOUR_CHIPS = {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1", "TPU_HOST_BOUNDS": "1,1,1"}


def slot_variables(runner: RunnerSpec, runs_jax: bool = True) -> dict[str, str]:
    variables = {**_KEEP_FREED_MEMORY, **environment(runner, runs_jax)}
    if runner.backend.platform == "tpu" and runner.backend.chips == 4:
        variables |= _FOUR_CHIPS
    if runner.backend.resource != "GPU":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def local_variables() -> dict[str, str]:
    """What a worker on the driver's machine takes over from the driver."""
    return {"HOME": str(Path.home()), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def ray_parent_folder() -> str:
    """Not TMPDIR, which can be too long for the paths of sockets."""
    return os.environ.get("RAY_TMPDIR", "/tmp")
