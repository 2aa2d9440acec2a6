"""How a run ends."""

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
        return f"not finished: {str(self).rstrip('.')}. The same command goes on from the finished cases."


class Unchecked(NotImplementedError):
    """A case exists, but cannot be checked here. Unlike a missing kernel, that fails a gate."""


def first_line(error: BaseException) -> str:
    """An exception as one line that fits a table cell."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
