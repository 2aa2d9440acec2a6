"""Lowerings of several hosts and versions in one folder."""

import jax
import pytest

from opdiff.engine.lowering import stablehlo
from opdiff.names import file_name
from tests.runs import PLANTED

LOWER = ("mode=lowering", "ops=[exp,gelu,eig]", "dtypes=f32")


@pytest.fixture
def exp_for_tpu(opdiff, tmp_path):
    opdiff(*LOWER)
    return tmp_path / "output/lowerings/exp-default-float32-4099-normal/for_tpu_on_cpu.mlir"


def test_a_second_run_finds_no_difference(opdiff, exp_for_tpu):
    assert sorted(path.name for path in exp_for_tpu.parent.iterdir()) == [
        f"for_{target}_on_cpu.mlir" for target in ("cpu", "cuda", "rocm", "tpu")
    ]
    run = opdiff(*LOWER, "fail_on=bits")
    assert run.code == 0 and {(row["status"], row["ops_without_source"]) for row in run.rows} == {
        ("exact", "0")
    }
    assert all("refused by tpu" in row["notes"] for row in run.rows if row["op_name"] == "eig")


def test_names_locations_and_line_ends_of_another_host_are_no_difference(opdiff, exp_for_tpu):
    text = (
        exp_for_tpu.read_text()
        .replace("@main", "@entry_7")
        .replace(
            "exponential %arg0 : tensor<4099xf32>",
            'exponential %arg0 : tensor<4099xf32> loc("jit(f)/exp"("a (1).py":3:4))',
        )
    )
    exp_for_tpu.with_name("for_tpu_on_tpu.mlir").write_text(
        text + '#loc1 = loc("x")\n', "utf-8-sig", newline="\r\n"
    )
    assert not opdiff(*LOWER).findings


def test_another_version_s_program_is_kept_and_its_difference_shown(opdiff, exp_for_tpu):
    old = exp_for_tpu.read_text().replace(jax.__version__, "0.9.0").replace("exponential", "log")
    exp_for_tpu.write_text(old)
    run = opdiff(*LOWER, "fail_on=diff")
    (finding,) = run.findings
    assert run.code == 1 and finding["op_name"] == "exp" and "against cpu with JAX 0.9.0" in finding["detail"]
    diff = (run.folder / "output/reports" / finding["evidence"] / "lowering.diff").read_text()
    assert "-    %0 = stablehlo.log %arg0" in diff and "+    %0 = stablehlo.exponential %arg0" in diff
    assert exp_for_tpu.with_suffix(".jax_0.9.0.mlir").read_text() == old


def test_another_revision_of_an_op_is_not_compared(opdiff, exp_for_tpu):
    exp_for_tpu.write_text(
        exp_for_tpu.read_text().replace("revision 1", "revision 0").replace("exponential", "log")
    )
    assert not opdiff(*LOWER).findings


def test_a_large_constant_is_remarked_on(opdiff):
    run = opdiff("mode=lowering", PLANTED, "ops=[embeds,healthy]", "lowering.targets=gpu")
    assert [row["constant_bytes"] for row in run.rows] == ["0", "2048"]
    assert "captures a constant of 2048 bytes" in run.out


def test_an_op_that_lost_its_source_is_counted():
    text = jax.jit(jax.lax.exp).lower(1.0).as_text(debug_info=True)
    assert not stablehlo.without_source(text)
    lost = "\n".join(
        line.partition(" loc(")[0] + " loc(unknown)" if "exponential" in line else line
        for line in text.splitlines()
    )
    assert stablehlo.without_source(lost) == {"stablehlo.exponential": 1}


def test_file_names_are_safe_and_distinct():
    texts = ["a/b", "a-b", "A/b", "../../x", ".", "", "x" * 500, "x" * 501, "a\0b\n", "é", "-rf"]
    names = list(map(file_name, texts))
    assert len(set(names)) == len(texts)
    assert all(
        name.isascii() and name.isprintable() and len(name) < 200 and "/" not in name and name[0] != "."
        for name in names
    )


def test_a_target_that_stopped_lowering_is_a_finding(opdiff, exp_for_tpu):
    for_cpu = next(exp_for_tpu.parents[1].glob("eig-default-*/for_cpu_on_cpu.mlir"))
    for_cpu.with_name("for_tpu_on_tpu.mlir").write_text(for_cpu.read_text())
    assert [(one["op_name"], one["subject_value"]) for one in opdiff(*LOWER).findings] == [("eig", "refused")]
