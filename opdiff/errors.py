"""How a run ends."""

import re
from enum import IntEnum


class ExitCode(IntEnum):
    FINISHED = 0
    FINDINGS = 1
    REFUSED = 2
    UNFINISHED = 3


class Refusal(Exception):
    """The run cannot be done as asked. The message is one line: the cause and the way out."""

    exit_code = ExitCode.REFUSED

    @property
    def line(self) -> str:
        return str(self)


class Unfinished(Exception):
    """The run stopped part way."""

    exit_code = ExitCode.UNFINISHED

    @property
    def line(self) -> str:
        return (
            f"not finished: {str(self).rstrip('.')}. "
            "With the same command a sweep goes on from its finished cases, and a model starts again."
        )


class DeviceBusy(Refusal):
    """Another process holds the chip, perhaps one that has just ended."""


class Poisoned(Unfinished):
    """A kernel left its device unusable. A worker then ends, and a run with no workers stops."""

    @property
    def line(self) -> str:
        return f"not finished: a kernel left its device unusable ({self}). cluster=local survives that."


class Unchecked(NotImplementedError):
    """A case exists, but cannot be checked here. Unlike a missing kernel, that fails a gate."""


def first_line(error: BaseException, reason: re.Pattern[str] | None = None) -> str:
    """An exception as one line that fits a table cell, with the line that has the `reason`."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # XLA may give only a status code or a heading at first.
    shown = lines[:2] if lines[0].endswith(":") else lines[:1]
    found = [line for line in lines if reason and reason.search(line)]
    shown += found[:1] if not set(found) & set(shown) else []
    return f"{type(error).__name__}: {' '.join(line[:400] for line in shown)}"
