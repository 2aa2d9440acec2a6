import os

from opdiff.judge.fault import Blame, Cause, Fault
from opdiff.report.console import _grouped
from opdiff.report.findings import Finding
from opdiff.terminal import Terminal


def finding(dtype, verdict):
    row = {"source": "", "op_name": "model", "transform": "none", "dtype": dtype}
    return Finding(row, Fault(Cause.ACCURACY, Blame.NEITHER, diagnosis=verdict), None)


def test_dtypes_share_a_line_and_verdicts_do_not():
    findings = [finding("float32", "fusion"), finding("bfloat16", "fusion"), finding("bfloat16", "")]
    assert _grouped(findings) == [findings[:2], findings[2:]]


def test_a_reader_that_leaves_early_stops_nothing(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as out, (tmp_path / "err").open("w") as err:
        terminal = Terminal(out, err)
        terminal.say("unread")
        terminal.say("unread")
        terminal.notice("still running")
    assert "still running" in (tmp_path / "err").read_text()
