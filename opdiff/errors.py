"""The two ways in which a run ends early."""


class Refusal(Exception):
    """The run cannot be done as asked (exit 2). The message is one line: the cause and the way out."""


class Unfinished(Exception):
    """The run stopped part way (exit 3). The same command goes on from the finished shards."""


def first_line(error: BaseException) -> str:
    """An exception as one line that fits a table cell."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
