"""The pages of models and ports say what is wrong and what to do, for every verdict."""

import re

import pytest
from playwright.sync_api import expect

from tests.runs import ROOT

STORIES = "#findings tbody tr"
IN_TORCH = f"model={ROOT}/tests/models/in_torch.py"
EXAMPLES = "model=opdiff.examples"
HEAD = "import jax, jax.numpy as jnp, numpy as np\nX = np.linspace(1, 2, 64, dtype='f').reshape(4, 16)\n"


def model(body, name="make"):
    return f"def {name}():\n    def fn(x):\n        return {body}\n    return fn, (X,)\n"


@pytest.fixture(scope="module")
def port(report_of):
    return report_of([f"{EXAMPLES}.port:make", f"baseline.{EXAMPLES}.original:make"])


@pytest.fixture(scope="module")
def formula(report_of):
    return report_of(["mode=accuracy", f"{IN_TORCH}:one_pass_variance"])


def open_first(page, verdict):
    page.locator(STORIES, has=page.locator(".tag", has_text=verdict)).first.locator("a").click()
    expect(page.locator("#lead .next")).to_have_text(re.compile(r"(Remedy|What to do): \w.{12}"))
    return page.locator("#lead")


def test_a_search_finds_all_of_a_finding_and_changes_no_line(port, show):
    page = show(port)
    marks = "(lines) => lines.map((line) => [line.className, line.innerText])"
    before = page.locator(".programs .line").evaluate_all(marks)
    # A module, a function, a detail and the text of a line.
    for words, line in (("norm", 12), ("jax.nn.gelu", 15), ("59.9%", 12), ("self.up(h)", 15)):
        page.get_by_label("Search").fill(words)
        expect(page.locator(f"{STORIES} a")).to_have_text([f"port.py:{line}"])
        assert page.locator(".programs .line").evaluate_all(marks) == before


def test_a_port_speaks_of_functions_and_short_paths(port, show):
    page = show(port)
    expect(page.locator("#terms")).to_have_text("", use_inner_text=True)
    expect(page.locator(".programs")).to_contain_text("Differs from original.py:17")
    expect(page.locator(".programs h3.mono").first).to_have_text("opdiff/examples/port.py")
    assert str(ROOT) not in page.locator("body").inner_text()
    expect(open_first(page, "port").locator("h2")).to_have_text("jax.nn.standardize")
    expect(page.locator("#others summary")).to_contain_text("jax.nn.gelu at port.py:15")


def test_a_clean_port_has_its_count_beside_its_verdict(report_of, show):
    page = show(report_of([f"{IN_TORCH}:clean", f"baseline.{IN_TORCH}:clean"]))
    expect(page.locator(".verdict + p")).to_contain_text("computed values")


def test_a_port_in_pytorch_has_its_module_and_remedy(report_of, show):
    page = show(report_of([f"{IN_TORCH}:wider_epsilon", f"baseline.{IN_TORCH}:clean"]))
    expect(page.locator(".programs .line.subject").first).to_contain_text("self.norm(x)")
    expect(open_first(page, "port")).to_contain_text(re.compile("In norm.*Remedy: eps=1e-05 agrees"))


def test_a_formula_has_the_growth_of_its_error_and_no_flawless_charts(formula, show):
    page = show(formula)
    card = open_first(page, "formula")
    expect(card.locator(".growth .legendtext")).to_have_text(["each step", "a finding"])
    expect(page.locator("#errors")).to_have_count(0)
    assert card.inner_text().count("Remedy") == 1 and "already rounded" in card.inner_text()


def test_the_row_of_a_whole_model_has_its_measured_error(formula, show):
    page = show(formula)
    page.locator("#map").get_by_role("link", name="model", exact=True).click()
    expect(page.locator("#lead")).to_contain_text("from float64")
    expect(page.locator("#view")).not_to_contain_text("No error")


def test_a_replayed_model_says_what_its_error_was(report_of, show):
    texts = [HEAD + model(body) for body in ("jnp.log1p(x / 4096)", "jnp.log(1 + x / 4096)")]
    commands = (["mode=record", "model=net.py:make"], ["mode=replay", "model=net.py:make"])
    page = show(report_of(*commands, files={"net.py": texts}))
    expect(page.locator(".verdict")).to_contain_text("The outputs got worse")
    expect(open_first(page, "got worse")).to_contain_text(
        re.compile(r"was \S+e-0[78] from float64, now \S+e-05")
    )


def test_what_was_not_checked_has_a_card_and_is_no_finding(report_of, show):
    text = HEAD + model("jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)")
    page = show(report_of(["mode=accuracy", "model=net.py:make"], files={"net.py": [text]}))
    expect(page.locator("#headline .tag").last).to_have_text("1 unchecked")
    expect(page.locator("#headline")).not_to_contain_text("1 finding")
    expect(page.locator(".source .line.other")).to_contain_text("pure_callback")
    expect(open_first(page, "unchecked")).to_contain_text("may be right or wrong")


def test_other_bits_say_how_to_get_equal_ones(report_of, show):
    text = HEAD + model("x[:, :8] @ X.T[:8] + x[:, 8:] @ X.T[8:]", "halves") + model("x @ X.T", "whole")
    command = ["model=net.py:halves", "baseline.model=net.py:whole", "fail_on=bits"]
    page = show(report_of(command, files={"net.py": [text]}))
    expect(page.locator(".programs")).to_contain_text("bits, against net.py:9")
    expect(open_first(page, "bits")).to_contain_text("the mathematics agree")


def test_a_fusion_says_that_the_compiler_is_at_fault(report_of, show):
    page = show(report_of(["mode=accuracy", f"model={ROOT}/tests/models/fusion.py:bad_stellar_flux"]))
    expect(open_first(page, "fusion")).to_contain_text("once the compiler fuses")


def test_a_leak_between_rows_has_its_line_and_an_action(report_of, show):
    text = HEAD + model("jnp.tanh(x - x.mean(0))")
    page = show(report_of(["mode=accuracy", "model=net.py:make", "batch_axes=[0]"], files={"net.py": [text]}))
    expect(page.locator(".source .line.subject")).to_contain_text("x.mean(0)")
    expect(page.locator("table.grid")).to_contain_text("see the findings")
    expect(page.locator(".key")).to_have_text(re.compile("^✗ a finding in your code passes known"))
    expect(page.locator(STORIES)).to_contain_text("sees other rows along axis 0")
    expect(open_first(page, "leak")).to_contain_text("depends on other rows")
    expect(page.locator("body")).not_to_contain_text("error goes away")
