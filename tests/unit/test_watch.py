"""The timeout of a call, in a process of its own, since it ends that process."""

import subprocess
import sys

import pytest

from opdiff.engine.worker.watch import take_evidence
from opdiff.judge import Status

SCRIPT = """
import signal, sys, time
from pathlib import Path
{before}
from opdiff.engine.worker.watch import Watch

with Watch(Path(sys.argv[1])) as watch, watch.running("a case", "a stage", {timeout}):
    {call}
"""
HANDLE = "signal.signal(signal.SIGALRM, lambda *_: None)"


def watched(tmp_path, before, call, timeout):
    script = SCRIPT.format(before=before, call=call, timeout=timeout)
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "attempt"], check=False)
    return ended.returncode, take_evidence(tmp_path / "attempt")


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", "signal.alarm(15); signal.alarm(0)"),
        ("", HANDLE),
        ("signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())", "pass"),
    ],
    ids=["cancels an alarm", "handles alarms", "starts with signals blocked"],
)
def test_a_hang_is_ended_whatever_the_process_does_with_alarms(tmp_path, before, call):
    code, death = watched(tmp_path, before, f"{call}; time.sleep(3)", 0.2)
    assert code and (death.case_id, death.stage, death.status) == ("a case", "a stage", Status.TIMEOUT)
    assert 'File "<string>"' in death.log


def test_an_alarm_of_the_users_own_is_no_timeout(tmp_path):
    code, death = watched(tmp_path, HANDLE, "signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(0.1)", 60)
    assert (code, death.status) == (0, None)
