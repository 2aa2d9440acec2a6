"""Each kind of HTML report in headless Chromium, offline."""

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from opdiff.report.html import write_html
from opdiff.report.review import review
from opdiff.report.schema import rows_of, to_table
from tests.runs import PLANTED

HOSTILE = '</script><img src=x onerror="window.broken=1"><a href="x">%{y}</a>{{script}}'
SWEEP = (PLANTED, "ops=[healthy,off_by_20,one_nan]", "inputs=uniform")
STORIES = "#findings tbody tr"
MODEL = f"""import jax.numpy as jnp
import numpy as np


def variance(x):
    # {HOSTILE}
    return jnp.mean(x * x, -1) - jnp.mean(x, -1) ** 2


def make():
    x = np.random.default_rng(0).normal(1000, 1, (8, 64)).astype(np.float32)
    return lambda x: variance(x) * 2, (x,)




UNRELATED = "a line that never ran"
"""


@pytest.fixture
def results(opdiff, tmp_path):
    opdiff(*SWEEP)
    return list(rows_of(pq.read_table(tmp_path / "output/reports/precision_report.parquet")))


def rendered(path, rows):
    write_html(path, [review("", to_table(rows), [], {"mode": "compare", "command": HOSTILE})])
    return path


def open_story(page, name):
    page.locator("#findings").get_by_role("link", name=name).first.press("Enter")
    expect(page.locator("#lead")).to_be_visible()


def test_a_sweep_names_its_sides_and_has_a_bug_report(opdiff, show):
    opdiff(*SWEEP, "investigate=60")
    page = show()
    for words in ("subject: JAX 0.", "baseline: PyTorch 2.", "JAX is wrong in 2 ops", "ULP is", "Blame"):
        expect(page.locator("header")).to_contain_text(words)
    open_story(page, "off_by_20")
    expect(page.locator("#coverage")).to_contain_text("are a sample")
    report = page.locator("#lead textarea").input_value()
    assert all(words in report for words in ("- Expected: ", "```python", "import jax", "jaxlib", "JAX 0."))
    page.get_by_role("button", name="Copy bug report").click()
    expect(page.locator("#lead [role=status]")).not_to_be_empty()


def test_views_and_filters_have_addresses(opdiff, show):
    opdiff(*SWEEP)
    page = show()
    open_story(page, "off_by_20")
    page.get_by_role("link", name="Overview").click()
    open_story(page, "one_nan")
    assert "NaN" in page.evaluate("histogram.data[0].x")
    expect(page.locator("#curve")).to_contain_text("NaN, ∞")
    page.go_back()
    page.go_back()
    page.reload()
    expect(page.locator("#errors h2")).to_have_text("Errors of off_by_20 in float32")
    assert page.evaluate("Math.max(...curve.data[0].y)") == pytest.approx(20, abs=1)
    page.get_by_role("link", name="Overview").click()
    page.get_by_label("cause").select_option("nan")
    page.reload()
    expect(page.locator(STORIES)).to_have_count(1)
    expect(page.locator("#map tbody th")).to_have_text(["one_nan"])
    page.go_back()
    expect(page.locator("#map tbody th")).to_have_count(3)
    page.keyboard.press("/")
    page.keyboard.type("ACCURACY")
    expect(page.locator("#map tbody th")).to_have_text(["off_by_20"])


def test_the_map_shows_the_side_that_is_wrong(results, show, tmp_path):
    def swapped(row):
        faults = [one.replace('"blame": "subject"', '"blame": "baseline"') for one in row["fault_data"]]
        return {**row, "fault_data": faults, "subject_ulp": 0.5}

    page = show(rendered(tmp_path / "page.html", list(map(swapped, results))))
    expect(page.locator("#map tr", has_text="off_by_20").locator("td.baseline")).to_contain_text("PyTorch: 2")
    expect(page.locator("#map .key")).to_contain_text("PyTorch wrong")


def test_a_remedy_that_ran_out_of_time_says_so(opdiff, show):
    run = opdiff(PLANTED, "ops=off_by_20,exp2", "dtypes=float32", "inputs=uniform", "investigate=0.01")
    page = show()
    open_story(page, run.findings[1]["op_name"])
    expect(page.locator("#lead")).to_contain_text("the search ran out of time")


def test_a_record_judges_nothing_and_its_replay_says_which_side_is_better(opdiff, show):
    opdiff("mode=record", "path=like_tpu", "ops=dot", "dtypes=float32", "inputs=normal")
    expect(show().locator("#headline")).to_have_text("nothing was judged")
    opdiff("mode=replay")
    page = show()
    expect(page.locator(".sides b")).to_have_text(["now:", "in the dump:"])
    page.get_by_label("known difference").check()
    open_story(page, "dot")
    expect(page.locator("#lead")).to_contain_text("got better")
    expect(page.locator("#curve .legendtext")).to_have_text(["now", "in the dump"])


def test_a_clean_run_says_so(opdiff, show):
    opdiff(PLANTED, "ops=healthy", "inputs=uniform")
    expect(show().locator("#headline")).to_have_text("no findings")


def test_a_multirun_has_its_jobs_side_by_side(opdiff, show):
    opdiff("-m", "tolerance.ulp32=16,64", *SWEEP)
    page = show()
    expect(page.locator("#jobs thead th")).to_have_text(["op", "tolerance.ulp32=16", "tolerance.ulp32=64"])
    expect(page.locator("#jobs")).to_contain_text("differently for 1 op")
    expect(page.locator("#jobs tbody tr").first.locator("td")).to_have_class(["subject", "pass"])
    expect(page.locator(STORIES)).to_have_count(3)
    page.get_by_label("job").select_option("tolerance.ulp32=64")
    expect(page.locator(STORIES)).to_have_count(1)


def test_a_model_shows_its_code_its_stack_and_its_error(opdiff, show, tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    opdiff("mode=accuracy", "model=net.py:make")
    page = show()
    expect(page.locator(".source .line.subject")).to_contain_text("jnp.mean(x * x, -1)")
    expect(page.locator(".source")).to_contain_text(HOSTILE)
    assert "a line that never ran" not in page.content()
    errors, marked = page.locator(".growth .chart").evaluate("(box) => box.data.map((trace) => trace.y)")
    assert errors[0] < 1e-6 and marked[0] > 1e-3
    open_story(page, "net.py:7")
    expect(page.locator("#lead .stack")).to_contain_text("variance(x) * 2")
    (tmp_path / "net.py").unlink()
    opdiff("mode=report")
    expect(show().locator(".source")).to_contain_text("was not there")


def test_a_port_stands_beside_its_original(opdiff, show):
    opdiff("model=opdiff.examples.port:make", "baseline.model=opdiff.examples.original:make")
    port, original = show().locator(".programs .columns > div").all()
    expect(port.locator(".line.subject")).to_contain_text(["jax.nn.standardize", "jax.nn.gelu"])
    expect(original.locator(".line.subject")).to_have_count(2)
    expect(port.locator(".line.pass", has_text="up.weight")).to_contain_text("original.py:")


def test_text_stays_text_and_only_python_source_is_read(results, show, tmp_path):
    (tmp_path / "notes.txt").write_text("not for the page")
    names = {"op_name": HOSTILE, "subject": HOSTILE, "source": f"{tmp_path}/notes.txt:1"}
    page = show(rendered(tmp_path / "page.html", [{**row, **names} for row in results]))
    assert "not for the page" not in page.content()
    expect(page.locator("#findings")).to_contain_text(HOSTILE)
    expect(page.locator("#map")).to_contain_text(HOSTILE)
    open_story(page, "notes.txt")
    expect(page.locator("#curve")).to_contain_text("</script><img")


def test_five_thousand_ops_and_findings_stay_small_and_quick(results, show, tmp_path):
    rows = [
        {
            **results[at % len(results)],
            "op_name": f"op{at // 4}",
            "dtype": f"float{at % 4}",
            "case_id": str(at),
        }
        for at in range(20_000)
    ]
    path = rendered(tmp_path / "page.html", rows)
    assert path.stat().st_size < 15e6
    page = show(path)
    assert page.evaluate("data.findings.length") == 5000
    assert page.evaluate("() => { const at = Date.now(); render(); return Date.now() - at }") < 2000
    page.get_by_label("Search").fill("op4999")
    expect(page.locator("#map tbody th")).to_have_text(["op4999"])
    page.get_by_label("Search").fill("")
    page.locator("#findings").get_by_role("button", name="Show more").click()
    page.locator(f"{STORIES} a").nth(40).click()
    page.go_back()
    expect(page.locator(f"{STORIES} a").nth(40)).to_be_focused()
    expect(page.locator(f"{STORIES} a").nth(40)).to_be_in_viewport()
