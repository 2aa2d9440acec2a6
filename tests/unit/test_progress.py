"""What a long task shows of itself."""

import io

from opdiff.engine.worker.watch import Watch, progress_in
from opdiff.terminal import Terminal
from tests.runs import wait_until


def test_long_work_tells_how_far_its_worker_is(tmp_path, monkeypatch):
    monkeypatch.setattr("opdiff.terminal._PLAIN_SECONDS", 0.01)
    assert progress_in(tmp_path) == ""
    Watch(tmp_path / "attempt").tell("7 cases")
    with Terminal(io.StringIO(), err := io.StringIO()).activity("capturing", lambda: progress_in(tmp_path)):
        wait_until(err.getvalue, "it has said something")
    assert err.getvalue().startswith("opdiff: capturing: ") and err.getvalue().endswith(" s, 7 cases\n")
