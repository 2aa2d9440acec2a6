"""JUnit, and rendering stored results again."""

from xml.etree import ElementTree

from tests.runs import PLANTED, snapshot


def test_junit_has_a_test_for_each_case(opdiff):
    run = opdiff(PLANTED, "ops=[healthy,off_by_20,raises,no_subject]", "inputs=normal")
    (suite,) = ElementTree.parse(run.folder / "output/reports/junit.xml").getroot()
    assert suite.attrib == {"name": "opdiff", "tests": "4", "failures": "1", "errors": "1", "skipped": "1"}
    assert [test.get("name") for test in suite] == [row["case_id"] for row in run.rows]
    assert "<b>bold</b>" in suite.find("testcase/error").get("message")


def test_a_report_is_rendered_again_without_running(opdiff, monkeypatch):
    opdiff(PLANTED, "ops=one_nan", "inputs=normal", "accept=known.yaml")
    run = opdiff(
        "-m",
        "seed=1,2",
        PLANTED,
        "ops=[one_nan,off_by_20]",
        "inputs=normal",
        "known=known.yaml",
        "investigate=9",
    )
    reports = run.folder / "output/reports"
    before = snapshot(reports)
    (reports / "precision_report.html").unlink()
    monkeypatch.setattr("opdiff.engine.sweep.command.open_session", None)
    assert opdiff("mode=report", "fail_on=diff").code == 1
    assert snapshot(reports) == before


def test_results_that_are_missing_or_damaged_are_refused(opdiff, tmp_path):
    opdiff("mode=report").refused("no results")
    assert not snapshot(tmp_path)
    opdiff("ops=neg", "inputs=normal")
    (tmp_path / "output/reports/precision_report.parquet").write_bytes(b"PAR1")
    opdiff("mode=report").refused("damaged")
