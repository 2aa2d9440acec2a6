"""The same op when it is eager, folded, exported or run twice."""

import jax
import pytest

from opdiff.cases import Case
from opdiff.ops.catalogue import BUILT_IN
from opdiff.runners.jax_export import serialise
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.program import OpProgram
from opdiff.settings import RunnerSpec
from tests.runs import PLANTED

ON_0_10 = pytest.mark.skipif(jax.__version__ != "0.10.2", reason="JAX 0.10.2 has this defect")


@ON_0_10
def test_folding_hides_the_fault_of_erf(opdiff):
    run = opdiff("path=constant", "baseline=jax", "ops=erf", "dtypes=f32", "inputs=edges")
    assert {(row["subject"], row["baseline"]) for row in run.rows} == {("jax:cpu:constant", "jax:cpu:jit")}
    assert run.verdicts == {("erf", "range", "baseline")}


def test_the_constant_path_has_large_operands_in_its_program():
    case = Case("exp", "default", "float32", "4099", "normal")
    op, runner = BUILT_IN["exp"], JaxRunner(RunnerSpec(path="constant"))
    assert "@main()" in runner.program_text(OpProgram(op, case), op.inputs(case, 0), optimised=False)


def test_an_export_equals_the_native_run(opdiff):
    ops = "ops=[exp,psum,random_bits,cholesky,jit_scalar]"
    rows = opdiff(
        "path=export", "baseline=jax", "baseline.path=eager", ops, "dtypes=[f32,u32,bool]", "inputs=normal"
    ).rows
    statuses = {(row["op_name"], row["status"]) for row in rows}
    assert statuses == {
        *((op, "exact") for op in ("exp", "psum", "random_bits", "cholesky")),
        ("jit_scalar", "unsupported"),
    }
    assert all("only takes path=jit" in row["notes"] for row in rows if row["status"] == "unsupported")


def test_an_export_holds_every_platform_that_has_the_op():
    def platforms(function):
        return set(jax.export.deserialize(bytearray(serialise(function, [jax.numpy.eye(3)]))).platforms)

    assert platforms(jax.lax.exp) == {"cpu", "cuda", "rocm", "tpu"}
    assert "cpu" in platforms(jax.lax.linalg.eig) and "tpu" not in platforms(jax.lax.linalg.eig)


def test_paths_sweep_side_by_side(opdiff):
    run = opdiff("-m", "path=jit,eager", PLANTED, "ops=off_by_20", "inputs=normal")
    assert {(one["job"], one["subject"], one["cause"]) for one in run.findings} == {
        ("path=jit", "jax:cpu:jit", "accuracy"),
        ("path=eager", "jax:cpu:eager", "accuracy"),
    }


@pytest.mark.parametrize("baseline", ["torch", "jax"])
def test_other_bits_in_a_second_run_are_unstable(opdiff, baseline):
    run = opdiff(PLANTED, "ops=[wobbles,off_by_5]", "inputs=normal", f"baseline={baseline}")
    assert run.verdicts == {("wobbles", "unstable", "subject")}


def test_a_finding_keeps_its_programs_until_the_next_run(opdiff):
    run = opdiff(PLANTED, "ops=off_by_20", "inputs=normal")
    folder = run.folder / "output/reports" / run.findings[0]["evidence"]
    assert "stablehlo.bitcast_convert" in (folder / "stablehlo.mlir").read_text()
    assert "fusion" in (folder / "optimised.hlo").read_text()
    opdiff(PLANTED, "ops=healthy", "inputs=normal")
    assert not folder.exists()


def test_a_dtype_that_a_kernel_lacks_is_no_error(opdiff):
    (row,) = opdiff("ops=top_k", "variants=default", "dtypes=int4", "shapes=33x7", "inputs=normal").rows
    assert row["status"] in ("unsupported", "exact")


def test_a_path_that_a_framework_lacks_is_refused(opdiff):
    opdiff("baseline.path=export").refused("eager, compile")
    opdiff("mode=lowering", "path=eager").refused("path=eager")


def test_a_missing_extra_is_refused_with_its_install_command(opdiff, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    opdiff("baseline=tf").refused("pip install tensorflow-cpu")
    opdiff("mode=lowering", "lowering.tpu=v5e").refused('pip install "jax[tpu]"')
