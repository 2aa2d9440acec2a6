"""How much memory this process can have."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def memory_bytes() -> int:
    """The node's memory, or less if a container or a batch system sets a limit."""
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of this process's control group and of those around it, in either version of cgroups."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(own.lstrip("/"))
        for folder in (group, *group.parents):
            # A group with no limit has no such file, or says "max".
            with suppress(OSError, ValueError):
                yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
