"""Compiling a model's programs on the other cores, while its run goes on."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any


class Compiler:
    """XLA compiles outside the interpreter's lock, and gives the same program on any thread."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def ahead(self, lowered: Any) -> Callable[[], Any]:
        """Gives a function that waits for the compiled program."""
        waiting = [lowered]  # Whoever compiles it takes it out, which frees it.

        def compile_it() -> Any:
            return waiting.pop().compile()

        future: Future[Any] = self._pool.submit(compile_it)

        def compiled() -> Any:
            nonlocal future
            if future.cancel():  # No thread has got to it, and this one would only wait.
                future = Future()
                try:
                    future.set_result(compile_it())
                except Exception as error:
                    future.set_exception(error)
            return future.result()

        return compiled


@contextmanager
def compiling_ahead(threads: int | None) -> Iterator[Compiler | None]:
    """`threads` counts the caller's own, and is by default one for each core."""
    if (others := (threads or len(os.sched_getaffinity(0))) - 1) < 1:
        yield None
        return
    pool = ThreadPoolExecutor(others)
    try:
        yield Compiler(pool)
    finally:
        pool.shutdown(cancel_futures=True)
