"""The HTML report in headless Chromium, offline."""

import shutil

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect, sync_playwright

from opdiff.report.html import write_html
from opdiff.report.review import review
from opdiff.report.schema import rows_of, to_table
from tests.runs import PLANTED

HOSTILE = '</script><img src=x onerror="window.broken=1"><a href="x">%{y}</a>{{script}}'


@pytest.fixture
def show():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, problems = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))

        def open_(path):
            page.goto(path.as_uri(), timeout=120_000)
            page.wait_for_selector("#map .main-svg")
            return page

        yield open_
        browser.close()
        assert not problems


@pytest.fixture
def results(opdiff, tmp_path):
    opdiff(PLANTED, "ops=[healthy,off_by_20,one_nan]", "inputs=[normal,uniform]")
    return list(rows_of(pq.read_table(tmp_path / "output/reports/precision_report.parquet")))


def rendered(path, rows):
    write_html(path, [review("", to_table(rows), [], {"mode": "compare", "command": HOSTILE})])
    return path


def test_findings_filters_and_charts(opdiff, show):
    run = opdiff("-m", "path=jit,eager", PLANTED, "ops=[healthy,off_by_20,one_nan]", "inputs=uniform")
    page = show(run.folder / "output/reports/precision_report.html")
    findings = page.locator("#findings tr[tabindex]")
    expect(findings).to_have_count(4)
    assert page.evaluate("map.layout.xaxis.ticktext") == ["float32 · path=eager", "float32 · path=jit"]
    page.select_option("#job", "path=jit")
    page.fill("#search", "ACCURACY")
    expect(findings).to_have_count(1)
    findings.click()
    traces = page.evaluate("curve.data.map((trace) => [trace.name, Math.max(...trace.y)])")
    assert dict(traces) == {
        f"{runner} path={path}": ulp
        for path in ("jit", "eager")
        for runner, ulp in ((f"jax:cpu:{path}", pytest.approx(20, abs=1)), ("torch:cpu:eager", 0.01))
    }
    assert page.evaluate("[curve.layout.xaxis.type, curve.layout.yaxis.type]") == ["log", "log"]
    assert page.locator("#histogram .bars .point").count() > 0
    expect(page.locator("#provenance")).to_contain_text("jaxlib")


def test_text_stays_text(results, show, tmp_path):
    page = show(
        rendered(tmp_path / "page.html", [{**row, "op_name": HOSTILE, "subject": HOSTILE} for row in results])
    )
    expect(page.locator("#findings")).to_contain_text(HOSTILE)
    expect(page.locator("#map")).to_contain_text(HOSTILE)
    assert page.evaluate("window.broken") is None and page.locator("img, svg a[href]").count() == 0


def test_a_hundred_thousand_cases_stay_small_and_searchable(results, show, tmp_path):
    rows = [
        {
            **results[at % len(results)],
            "op_name": f"op{at // 20}",
            "dtype": f"float{at % 4}",
            "case_id": str(at),
        }
        for at in range(100_000)
    ]
    path = rendered(tmp_path / "page.html", rows)
    assert path.stat().st_size < 15e6
    page = show(path)
    expect(page.locator("#findings tr[tabindex]")).to_have_count(200)
    page.fill("#search", "op4999")
    expect(page.locator("#map")).to_contain_text("op4999", timeout=30_000)
