"""Timing whole processes."""

import math
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

OPDIFF = (sys.executable, "-m", "opdiff")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    largest_process: int
    """Peak resident bytes of the process or any descendant."""
    first_process: int


@dataclass(frozen=True)
class Line:
    """One line of the table of targets: a ratio of two figures of one run, and its bound."""

    work: str
    figures: str
    """The two figures and what they are, such as `4.1 s against the script's 2.9 s`."""
    ratio: float
    at_most: float = math.inf
    at_least: float = 0

    @property
    def cells(self):
        if self.at_least:
            target = f"at least {self.at_least:.3g}"
        elif self.at_most < math.inf:
            target = f"at most {self.at_most:.2g}"
        else:
            return self.work, self.figures, f"{self.ratio:.2f}", "none", ""
        is_met = self.at_least <= self.ratio <= self.at_most
        return self.work, self.figures, f"{self.ratio:.2f}", target, "yes" if is_met else "**no**"


def _peak(pid):
    with open(f"/proc/{pid}/status") as status:
        return next((int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM")), 0)


def measure(command, folder, exit_code=0):
    peaks = {}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "console.txt").open("w") as console:
        start = time.perf_counter()
        process = psutil.Popen(command, cwd=folder, stdout=console, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for one in [process, *process.children(recursive=True)]:
                    peaks[one.pid] = max(peaks.get(one.pid, 0), _peak(one.pid))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - start
    if process.returncode != exit_code:
        sys.exit(f"{' '.join(command)} failed:\n{(folder / 'console.txt').read_text()[-2000:]}")
    return Measurement(seconds, max(peaks.values()), peaks[process.pid])


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")


def gigabytes(size):
    return f"{size / 1e9:.2f} GB"
