"""The timer that ends a worker whose call hangs."""

import ctypes
import faulthandler
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO


@contextmanager
def killing_timer(trace: IO[bytes]) -> Iterator[Callable[[float], None]]:
    """Gives a function that sets the seconds until the stack is written and the process ends. 0 is never.

    No Python code can end a native call that hangs, but a signal can. It is not `SIGALRM`, since a process
    has only one alarm, and the user's code may set, cancel or handle that.
    """
    number = signal.SIGRTMIN + 5
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()

    def check(answer: int) -> None:
        if answer:
            raise OSError(error := ctypes.get_errno(), f"a timeout cannot be set: {os.strerror(error)}")

    def kill_after(seconds: float) -> None:
        itimerspec = struct.pack("4l", 0, 0, *divmod(round(seconds * 1e9), 10**9))
        check(library.timer_settime(timer, 0, itimerspec, None))

    sigevent = struct.pack("Pi", 0, number).ljust(64, b"\0")
    check(library.timer_create(time.CLOCK_MONOTONIC, sigevent, ctypes.byref(timer)))
    # A process inherits the signals that its parent ignores or blocks.
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    faulthandler.register(number, trace, chain=True)
    try:
        yield kill_after
    finally:
        library.timer_delete(timer)
        faulthandler.unregister(number)
