import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    """Runs commands in one new folder, for the tests of a module to share, and gives the last one's page."""
    from opdiff.cli.main import main

    def run(*commands, files=None):
        folder = tmp_path_factory.mktemp("run")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(sys, "path", list(sys.path))
            for at, command in enumerate(commands):
                for name, texts in (files or {}).items():
                    (folder / name).write_text(texts[at])
                assert main(["cluster=inline", "investigate=0", *command]) in (0, 1)
        return folder / "output/reports/precision_report.html"

    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    context, problems = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith("http") and problems.append(request.url))

    def open_(path=tmp_path / "output/reports/precision_report.html"):
        page.goto("about:blank")
        page.goto(path.as_uri(), timeout=120_000)
        assert not problems
        return page

    yield open_
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate("render()")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "too wide for a phone"
    assert page.evaluate("window.broken") is None and page.locator("img, svg a[href]").count() == 0
    context.close()
    assert not problems
