"""Scripts and remedies."""

import itertools
import subprocess
import sys
import time

import jax
import pytest

from opdiff.report.script import script
from tests.runs import PLANTED

# With None in its place, importing opdiff fails.
WITHOUT_OPDIFF = "import runpy, sys; sys.modules['opdiff'] = None; runpy.run_path(sys.argv[1])"
ON_0_10 = pytest.mark.skipif(jax.__version__ != "0.10.2", reason="JAX 0.10.2 has this defect")


def only_script(run, cause):
    (finding,) = (one for one in run.findings if one["cause"] == cause and one["known"] == "False")
    assert finding["reproduces"] == "True"
    return finding, run.folder / "output/reports" / finding["repro"]


@ON_0_10
def test_a_script_fails_alone_and_passes_once_the_defect_is_gone(opdiff):
    finding, path = only_script(
        opdiff("cases=exp2/default/float32/4099/uniform", "investigate=60"), "accuracy"
    )
    assert finding["remedy"].startswith("compute in float64: 0.5")
    ended = subprocess.run([sys.executable, "-c", WITHOUT_OPDIFF, path], capture_output=True, text=True)
    assert ended.returncode == 1 and ended.stderr.startswith(
        f"accuracy: {finding['subject_value']}, should be"
    )
    text = path.read_text()
    assert len(text.splitlines()) <= 22 and "np.full((1,)" in text and jax.__version__ in text
    mended = {}
    exec(text.replace("jax.jit(f)(x0)", "np.exp2(x0)").replace("jax.config.update", "print"), mended)
    assert mended["got"] == pytest.approx(mended["right"])


@ON_0_10
def test_a_length_that_matters_is_kept(opdiff):
    _, path = only_script(opdiff("cases=reduce_max/default/float32/4099/structured", "investigate=60"), "nan")
    assert "x0 = np.full((4096,), 1.0, np.float32)\nx0.flat[4095] = nan\n" in path.read_text()


@pytest.mark.parametrize(
    ("case", "cause", "word"),
    [
        ("wrong_twin/default/float32/64/normal", "accuracy", "torch.Tensor.neg"),
        ("flipped_zero/default/float32/64/special", "zero_sign", "np.signbit"),
        ("one_nan/default/float32/64/normal", "nan", "jax.jit"),
    ],
)
def test_each_kind_of_fault_gets_a_script_that_was_run(opdiff, case, cause, word):
    _, path = only_script(opdiff(PLANTED, f"cases={case}", "investigate=60"), cause)
    assert word in path.read_text()


@ON_0_10
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("neg/default/complex64/4099/special", "zero_sign"),
        ("reduce_max/default/complex64/33x7/special", "inf"),
        ("integer_pow/default/complex64/4099/special", "nan"),
        ("pow/scalar_lhs/complex64/scalar__67/structured", "nan"),
    ],
)
def test_a_fault_in_one_part_of_a_complex_value_gets_a_script_that_fails(opdiff, case, cause):
    fresh = [one for one in opdiff(f"cases={case}", "investigate=60").findings if one["known"] == "False"]
    assert {one["reproduces"] for one in fresh if one["cause"] == cause} == {"True"}
    assert "subnormal" not in {one["cause"] for one in fresh}
    assert not any("e+308" in one["true_value"] for one in fresh), "a truth past float64 is shown as infinite"


def test_a_twin_that_raises_gets_a_script_with_that_call_and_an_empty_operand_keeps_its_shape(opdiff):
    run = opdiff(PLANTED, "cases=twin_fails_if_empty/*/normal", "investigate=60")
    (finding,) = run.findings
    assert (finding["cause"], finding["blame"], finding["reproduces"]) == ("error", "baseline", "True")
    assert "return torch.amax(" in (run.folder / "output/reports" / finding["repro"]).read_text()


def test_a_form_that_does_not_fail_gives_way_to_one_that_does(opdiff):
    """Transcribing the op and differentiating that would lose its custom rule."""
    (finding,) = opdiff(
        PLANTED, "cases=wrong_slope/default/float32/67/normal/grad", "investigate=60"
    ).findings
    path = opdiff("mode=report").folder / "output/reports" / finding["repro"]
    assert finding["reproduces"] == "True" and "1.001" in path.read_text() and not finding["remedy"]


def test_a_script_that_does_not_fail_is_not_said_to(opdiff):
    """No form of the op can carry its planted rule for other batch sizes."""
    (finding,) = opdiff(
        PLANTED, "cases=batch_dependent/default/float32/64/normal/vmap", "investigate=60"
    ).findings
    assert finding["repro"] and finding["reproduces"] == "False"


def test_text_stays_in_its_comment():
    text = script(
        'coding: utf-7 """\nraise ValueError\r\x0c\u2028', "\nraise ValueError", {}, [], ["done = True"]
    )
    variables = {}
    exec(compile(text.encode(), "script", "exec"), variables)
    assert variables["done"]


def test_a_case_that_cannot_be_investigated_costs_nothing(opdiff):
    run = opdiff(PLANTED, "ops=[broken_inputs,healthy]", "inputs=normal", "investigate=60")
    assert [row["status"] for row in run.rows] == ["exact", "error"] and run.dump.exists()


def test_a_new_finding_keeps_its_script_beside_a_known_one_in_another_output(opdiff, tmp_path):
    (tmp_path / "known.yaml").write_text("known: [{reason: small, max_ulp: 100000, once: true}]")
    run = opdiff(
        PLANTED, "cases=two_outputs/*/64/normal", "mode=accuracy", "known=known.yaml", "investigate=60"
    )
    assert [(one["known"], one["reproduces"]) for one in run.findings] == [
        ("False", "True"),
        ("True", "True"),
    ]
    assert (
        "tree.leaves(jax.jit(f)(x0))[1]"
        in (run.folder / "output/reports" / run.findings[0]["repro"]).read_text()
    )


@ON_0_10
def test_the_most_important_findings_get_the_budget_however_slow_the_machine(opdiff, monkeypatch):
    def investigated(seconds):
        run = opdiff("ops=exp2,tanh,sinh", "dtypes=float32,bfloat16", "inputs=uniform,special", seconds)
        return [(one["remedy"], one["reproduces"]) for one in run.findings if one["known"] == "False"]

    whole = investigated("investigate=60")
    assert sum(bool(remedy) for remedy, _ in whole) > 1
    assert investigated("investigate=0.01") == [whole[0], *[("", "True")] * (len(whole) - 1)]
    minutes = itertools.count(time.monotonic(), 60)
    monkeypatch.setattr(time, "monotonic", lambda: next(minutes))
    assert investigated("investigate=60") == whole
