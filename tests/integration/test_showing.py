"""`opdiff.show`, short paths, and the words of findings that once misled."""

import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from opdiff import Refusal, explain, show
from opdiff.cases import DTYPES
from opdiff.errors import Unfinished
from opdiff.examples import original, port
from opdiff.judge import Question, Rule, Truth
from opdiff.judge.case import judge
from opdiff.judge.expectation import Expectation
from opdiff.report.findings import Finding
from opdiff.report.paths import shortener


@pytest.fixture(scope="module")
def findings():
    fn, args = port.make()
    return explain(fn, *args, baseline=original.make())


@pytest.fixture
def printed(capfd):
    def lines(table):
        capfd.readouterr()
        show(table)
        return capfd.readouterr().out.splitlines()

    return lines


def test_it_prints_the_console_s_lines_with_short_paths(findings, printed, opdiff):
    run = opdiff("model=opdiff.examples.port:make", "baseline.model=opdiff.examples.original:make")
    lines = printed(findings)
    assert lines[1].startswith("opdiff/examples/port.py:12  differs from opdiff/examples/original.py:17  ")
    assert len(lines) == 7 and set(lines) <= set(run.out.splitlines())
    assert run.findings[0]["source"] == f"{port.__file__}:12"


def test_some_rows_keep_their_words_and_none_is_no_all_clear(findings, printed):
    whole = printed(findings)
    assert printed(findings.slice(1))[:3] == ["1 finding, and 1 more that this table leaves out", *whole[3:5]]
    assert printed(findings.take([1, 0]))[1:5] == [*whole[3:5], *whole[1:3]]
    assert printed(findings.filter(pc.field("share") > 1))[0].startswith("0 findings, and 2 more")
    assert "approximate=False agrees" in printed(pa.Table.from_pylist(findings.to_pylist()))[2]
    with pytest.raises(Refusal, match="summary"):
        show(findings.select(["source"]))


def test_a_notebook_gets_html_in_which_text_stays_text(findings, printed, monkeypatch):
    hostile, shown = '<img src=x onerror="alert(1)">\x1b[31m', []
    display = SimpleNamespace(display=lambda forms, raw: shown.append(forms))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object, display=display))
    rows = [{**row, "source": hostile, "summary": hostile} for row in findings.to_pylist()]
    assert printed(pa.Table.from_pylist(rows)) == printed(findings) == []
    attacked, usual = (ElementTree.fromstring(one["text/html"]) for one in shown)
    assert attacked.find(".//img") is None and attacked.findtext(".//code").startswith("<img src=x")
    assert "\x1b" not in shown[0]["text/plain"]
    assert [one.text for one in usual.iter("code")] == [f"opdiff/examples/port.py:{at}" for at in (12, 15)]


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("at {here}/net.py:3 ({here}/a/b.py:4), and on", "at net.py:3 (a/b.py:4), and on"),
        ("In f at /usr/lib/python3/dist-packages/flax/linen.py:9.", "In f at flax/linen.py:9."),
        ("{here}/.venv/lib/site-packages/flax/a.py:1 < .venv/site-packages/b.py:2", "flax/a.py:1 < b.py:2"),
        ("/my env/site-packages/flax/a.py:1", "flax/a.py:1"),
        ("/elsewhere{here}/net.py:3 and {here}2/net.py:3 in exp/default/float32", None),
    ],
)
def test_paths_are_short_inside_sentences(text, short, tmp_path, monkeypatch):
    (here := tmp_path / "my work").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.syspath_prepend("/my env/site-packages")
    assert shortener()(text.format(here=here)) == (short or text.format(here=here))


def test_an_edited_copy_does_not_pass_for_the_installed_file():
    places = ["flax/a.py:1", "/env/site-packages/flax/a.py:1"]
    assert list(map(shortener(places), places)) == ["flax/a.py:1", "site-packages/flax/a.py:1"]


def summary_of(truth, x, result):
    expectation = Expectation(DTYPES["float32"], Rule.ELEMENTWISE, truth, pointwise=True)
    (fault,) = judge(expectation, [np.float32([[x]])], [[np.reshape(result, (1, 1))]], Question()).faults
    return Finding({"dtype": "float32"}, fault, None).summary


@pytest.mark.parametrize(("x", "result", "expected"), [(2049.5, 2048, "2050.0"), (1e5, 65504, "inf")])
def test_a_cast_should_be_a_value_that_its_dtype_holds(x, result, expected):
    said = summary_of(lambda x: Truth(x, dtype="float16", rule=Rule.ROUNDED), x, np.float16(result))
    assert said.endswith(f"should be {expected}")


def test_a_broken_structure_is_named_without_true_and_false():
    def truth(x):
        return Truth(x != x, rule=Rule.EXACT, label="broken: L is lower triangular")

    assert summary_of(truth, 2, True) == "at 2.0 -> broken: L is lower triangular"


def test_a_remedy_that_shows_no_gain_is_passed_over(opdiff):
    run = opdiff("mode=accuracy", "ops=gelu", "dtypes=bfloat16", "investigate=60")
    sized = [one for one in run.findings if one["ulp"] and one["known"] == "False"]
    assert sized
    for one in sized:
        assert not one["remedy"] or float(one["remedy"].split()[-2]) < float(f"{float(one['ulp']):.3g}")


def test_an_unfinished_run_does_not_promise_that_a_model_goes_on():
    assert "a model starts again" in Unfinished("interrupted").line
