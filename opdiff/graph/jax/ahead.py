"""Compiling a model's programs on all cores, while its run goes on."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

_MOST_THREADS = 8
"""One thread lowers the programs, and keeps no more than these busy."""


class Compiler:
    """XLA compiles outside the interpreter's lock, and gives the same program on any thread."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def ahead(self, lowered: Any) -> Callable[[], Any]:
        """Start to compile, and return a function that waits for the compiled program."""
        return self._pool.submit(lowered.compile).result


@contextmanager
def compiling_ahead(threads: int | None) -> Iterator[Compiler | None]:
    """A compiler, by default with a thread for each core. With only one, nothing is compiled ahead."""
    if (threads := threads or min(len(os.sched_getaffinity(0)), _MOST_THREADS)) == 1:
        yield None
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield Compiler(pool)
    finally:
        pool.shutdown(cancel_futures=True)
