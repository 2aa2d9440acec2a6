"""Loading large libraries without the garbage collector, which would walk them again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For the start of a process of opdiff's own. What is made here lasts, and is never walked later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
