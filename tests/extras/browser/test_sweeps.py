"""The pages of sweeps and replays never mislead, whatever is filtered or clicked."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests import planted

STORIES = "#findings tbody tr"
PLUGIN = f"plugins={__name__}"


def by_dtype(x):
    """In float32 it has two faults, and in bfloat16 none."""
    return planted.off_by(20)(x).at[5].set(np.nan) if x.dtype == np.float32 else -x


def by_seed(x):
    """Always wrong, and by an amount that depends on its inputs."""
    return -x * (1 + 1e-5 / (x % 1).min())


def both_wrong(x):
    return -x * 1.001


OPS = (
    *planted.OPS,
    planted.planted("by_dtype", by_dtype, dtypes=("float32", "bfloat16")),
    planted.planted("by_seed", by_seed),
    planted.planted("both_wrong", both_wrong, torch=lambda torch, x: both_wrong(x)),
)


@pytest.fixture(scope="module")
def sweep(report_of):
    ops = "healthy,by_dtype,both_wrong,wrong_twin,by_size,no_subject,no_truth,raises,exp2,cos,logistic"
    return report_of(
        [PLUGIN, f"ops={ops}", "dtypes=float32,bfloat16", "inputs=uniform,wide", "investigate=60"]
    )


def cell(page, op, dtype):
    column = page.locator("#map thead th").all_inner_texts().index(dtype)
    return page.locator("#map tbody tr", has=page.get_by_text(op, exact=True)).locator("> *").nth(column)


def go(page, address):
    page.evaluate(
        "(to) => new Promise((done) => { addEventListener('hashchange', done); location.hash = to; })",
        address,
    )


def test_a_filter_by_side_keeps_what_both_get_wrong(sweep, show):
    page = show(sweep)
    page.get_by_label("blame").select_option("JAX is wrong")
    expect(page.locator("#findings")).to_contain_text("both_wrong")
    expect(page.locator("#findings")).not_to_contain_text("wrong_twin")
    total = page.locator("#headline .tag").first.inner_text()
    expect(page.locator("#shown")).to_contain_text(re.compile(rf"^\d+ of {total}"))


def test_a_filter_by_dtype_keeps_a_finding_that_spans_several(sweep, show):
    page = show(sweep)
    page.get_by_label("known difference").check()
    page.get_by_label("dtype").select_option("bfloat16")
    expect(page.locator(STORIES, has_text="several dtypes")).to_contain_text("flushes subnormal")


def test_no_filter_changes_a_cell(sweep, show):
    page = show(sweep)
    cells = page.locator("#map tbody tr", has_text="by_dtype").locator("td")
    before = sorted(cells.all_inner_texts())
    for filters in ("cause=nan", "q=by_dtype+accuracy", "culprit=JAX+is+wrong"):
        go(page, filters)
        assert sorted(cells.all_inner_texts()) == before and "JAX: wrong about NaN" in "".join(before)


def test_a_search_works_from_the_page_of_an_op(sweep, show):
    page = show(sweep)
    go(page, "op=by_dtype")
    page.get_by_label("Search").press_sequentially("wrong_twin")
    expect(page.locator(STORIES)).to_have_count(1)
    page.go_back()
    expect(page.locator("#lead h2")).to_have_text("by_dtype")


def test_a_cell_opens_what_was_clicked(sweep, show):
    page = show(sweep)
    for words, cause in (("NaN", "nan:"), (re.compile(r"JAX: \d"), "accuracy:")):
        cell(page, "by_dtype", "float32").get_by_text(words).click()
        expect(page.locator("#lead dl")).to_contain_text(cause)
        page.go_back()
    cell(page, "by_dtype", "bfloat16").locator("a").click()
    expect(page.locator("#lead")).to_contain_text("bfloat16: Every case that was judged passes")
    expect(page.locator("#lead .finding")).to_have_count(0)


def test_a_cell_with_no_finding_gives_its_reason(sweep, show):
    page = show(sweep)
    cell(page, "no_subject", "float32").locator("a").click()
    expect(page.locator("#lead")).to_contain_text(re.compile("did not run.*no kernel for this"))
    page.go_back()
    page.locator("#map td a", has_text="known").first.click()
    expect(page.locator("#lead dl")).to_contain_text("flushes subnormal")
    go(page, "op=sin")
    expect(page.locator("#lead")).to_contain_text("was not selected")


def test_an_op_that_was_only_recorded_says_so(report_of, show):
    page = show(report_of(["mode=record", "ops=neg", "dtypes=float32", "inputs=normal"]))
    go(page, "op=neg")
    expect(page.locator("#lead")).to_contain_text("only recorded")


def test_every_finding_ends_in_an_action(sweep, show):
    page = show(sweep)
    findings = page.evaluate("data.findings.map((one) => [one.id, one.label])")
    assert {"unchecked", "JAX failed", "PyTorch is wrong", "both are wrong"} <= {one for _, one in findings}
    for address, _ in findings:
        go(page, f"finding={address}")
        expect(page.locator("#lead .next")).to_have_text(re.compile(r"(Remedy|What to do): \w.{15}"))


def test_the_largest_error_has_its_own_input(report_of, show, monkeypatch):
    monkeypatch.setenv("PLANTED_ULP", "20")
    page = show(report_of([PLUGIN, "ops=by_size,one_nan", "inputs=wide"]))
    expect(page.locator("#findings tbody tr", has_text="by_size")).to_contain_text("Largest error: ")
    go(page, "op=by_size")
    tame = re.search(r"ULP at (\S+)", page.locator("#lead summary").first.inner_text())
    largest = re.search(r"(\S+) ULP at (\S+), in by_size/", page.locator("#lead dl").inner_text())
    assert abs(float(tame[1])) < 1e6 < abs(float(largest[2])) and float(largest[1]) >= 1000
    go(page, "op=one_nan")
    expect(page.locator("#errors")).to_contain_text("wrong about NaN or infinity in 1 case.")


def test_a_cast_that_may_go_either_way_expects_no_value(report_of, show):
    page = show(report_of(["cases=convert_element_type/to_float8_e4m3fn/float32/4099/wide"]))
    go(page, "op=convert_element_type&q=saturates&known=yes")
    expect(page.locator("#lead dl")).to_contain_text("saturates in PyTorch")
    expect(page.locator("#lead dl")).not_to_contain_text("Expected")


def test_a_side_has_one_entry_in_the_filter(report_of, show):
    """A batch is held to JAX's own rows, so its sides are named by their runners."""
    page = show(
        report_of([PLUGIN, "ops=wrong_in_a_batch,off_by_20", "inputs=uniform", "transforms=none,vmap"])
    )
    blames = page.evaluate("data.findings.map((one) => [one.transform, one.blames])")
    assert {transform for transform, _ in blames} == {"none", "vmap"}
    assert all(entries[0] == "JAX is wrong" for _, entries in blames)


def test_back_returns_to_the_place_the_open_cards_and_the_focus(sweep, show):
    page = show(sweep)
    page.set_viewport_size({"width": 1000, "height": 400})
    clicked = cell(page, "healthy", "float32").locator("a")
    clicked.scroll_into_view_if_needed()
    place = "[scrollY, document.querySelector('#map .scroll').scrollTop]"
    before = page.evaluate(place)
    clicked.click()
    expect(page.locator("#lead h2")).to_have_text("healthy")
    page.go_back()
    expect(clicked).to_be_focused()
    assert page.evaluate(place) == before and min(before) > 0
    go(page, "op=by_dtype")
    page.locator("#others summary").first.click()
    page.locator("#others").get_by_role("link", name="Link to this finding").click()
    page.go_back()
    expect(page.locator("#others").get_by_role("link", name="Link to this finding")).to_be_focused()


def test_a_page_that_is_sent_alone_has_its_scripts(sweep, show, tmp_path):
    page = show(shutil.copy(sweep, tmp_path / "alone.html"))
    go(page, "op=both_wrong")
    with page.expect_download() as download:
        page.locator("#lead").get_by_role("link", name="Download the script").click()
    script = sweep.parent / "repro" / download.value.suggested_filename
    assert download.value.path().read_text() == script.read_text()
    assert page.locator("a:not([href^='#'], [href^='data:'])").count() == 0


def test_on_a_phone_the_map_has_room_for_its_cells(sweep, show):
    page = show(sweep)
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("#map tbody th a").first.evaluate(
        "(name) => name.append('_with_a_very_long_name'.repeat(3))"
    )
    assert page.locator("#map tbody th").first.bounding_box()["width"] < 390 * 0.4


def test_a_multirun_over_seeds_compares_the_size_of_errors(report_of, show):
    page = show(report_of(["-m", "seed=1,2", PLUGIN, "ops=[healthy,by_seed]", "inputs=uniform"]))
    expect(page.locator("#jobs thead th")).to_have_text(["op", "seed=1", "seed=2"])
    expect(page.locator("#jobs p")).to_contain_text("For 1 op they end the same way, but with largest errors")
    page.locator("#jobs tbody tr").first.locator("td a").last.click()
    expect(page.locator("#lead summary").first).to_contain_text("seed=2")
    go(page, "q=healthy")
    expect(page.locator("#jobs p")).to_contain_text("For 1 op")


def test_a_replay_leads_with_what_got_worse_and_says_what_it_was(report_of, show):
    text = """from tests.planted import off_by, planted
OPS = [planted(name, off_by(ulp)) for name, ulp in zip(["mended", "slightly", "gravely"], {})]
"""
    files = {"before.py": [text.format((5000, 0, 0))] * 2, "after.py": [text.format((0, 20, 900))] * 2}
    record = ["mode=record", "plugins=before", "ops=mended,slightly,gravely", "inputs=uniform"]
    page = show(report_of(record, ["mode=replay", "plugins=after"], files=files))
    expect(page.locator("#headline .tag")).to_have_text(["2 findings", "1 improvement"])
    for names in (page.locator(f"{STORIES} a"), page.locator("#map tbody th")):
        expect(names).to_have_text(["gravely", "slightly", "mended"])
    expect(page.locator("#map td").last).to_have_text(re.compile(r"got better: was \S+e\+0[34] ULP, now 0$"))
    expect(page.locator(STORIES).nth(1)).to_contain_text("was 0 ULP, now 20")
    expect(page.locator(f"{STORIES} .mono").last).to_contain_text("In the dump: ")
