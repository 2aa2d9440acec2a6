import re
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from opdiff.ops.catalogue import BUILT_IN
from tests.runs import PLANTED, dump_arrays

JAX_OP_DIFF_COLUMNS = (
    "op_name category dtype shape max_abs_error mean_abs_error max_rel_error mean_rel_error max_ulp_diff "
    "mean_ulp_diff matrix_rel_fro_error all_close jax_has_nan torch_has_nan torch_missing error_msg notes"
)


def markdown(run):
    return (run.folder / "output/reports/precision_report.md").read_text()


def test_planted_faults_get_their_cause_and_blame(opdiff):
    run = opdiff(PLANTED, "ops=[healthy,off_by_5,off_by_20,one_nan,flipped_zero,wrong_twin]")
    assert run.code == 0
    assert run.verdicts == {
        ("off_by_20", "accuracy", "subject"),
        ("one_nan", "nan", "subject"),
        ("flipped_zero", "zero_sign", "subject"),
        ("wrong_twin", "accuracy", "baseline"),
    }
    assert {row["status"] for row in run.rows if row["op_name"] == "healthy"} == {"exact"}
    assert {row["status"] for row in run.rows if row["op_name"] == "off_by_5"} == {"close"}
    assert re.search(r"off_by_20 +float32 +JAX is wrong +accuracy", run.out)
    assert [one["cause"] for one in run.findings][:4] == ["accuracy", "accuracy", "nan", "zero_sign"]


def test_reports_have_the_promised_columns(opdiff):
    run = opdiff("ops=exp2", "dtypes=float32")
    assert list(run.rows[0])[:17] == JAX_OP_DIFF_COLUMNS.split()
    assert {(row["subject"], row["baseline"], row["transform"]) for row in run.rows} == {
        ("jax:cpu:jit", "torch:cpu:eager", "none")
    }
    parquet = pq.read_table(run.folder / "output/reports/precision_report.parquet")
    assert parquet["case_id"].to_pylist() == [row["case_id"] for row in run.rows]
    assert parquet["status"].to_pylist() == [row["status"] for row in run.rows]
    assert markdown(run).startswith("# opdiff report\n\n## Findings")
    assert set(dump_arrays(run.dump)) == {row["case_id"] for row in run.rows}


def test_a_missing_kernel_on_either_side(opdiff):
    rows = {row["op_name"]: row for row in opdiff(PLANTED, "ops=[no_twin,no_subject]", "inputs=normal").rows}
    assert (rows["no_twin"]["status"], rows["no_twin"]["torch_missing"]) == ("diff", "True")
    assert rows["no_twin"]["baseline_ulp"] == ""
    assert rows["no_subject"]["status"] == "unsupported"
    assert "no kernel for this" in rows["no_subject"]["notes"]


def test_jax_only_records_and_leaves_figures_empty(opdiff):
    rows = opdiff("mode=jax_only", "ops=exp").rows
    assert {(row["status"], row["subject_ulp"], row["max_abs_error"], row["baseline"]) for row in rows} == {
        ("recorded", "", "", "")
    }


def test_accuracy_needs_no_baseline_and_writes_no_dump(opdiff):
    run = opdiff(PLANTED, "mode=accuracy", "ops=[healthy,off_by_5,off_by_20]", "inputs=normal")
    assert [row["status"] for row in run.rows] == ["exact", "close", "diff"]
    assert [float(row["subject_ulp"]) for row in run.rows] == [0, 5, 20]
    assert not run.dump.parent.exists()


def test_replay_finds_the_same_bits_even_where_jax_is_wrong(opdiff):
    recorded = opdiff("mode=jax-only", "ops=[exp2,add,dot,sort]", "dtypes=[f64,bf16,e5m2,int4]", "seed=7")
    expected = {row["case_id"]: row["status"].replace("recorded", "exact") for row in recorded.rows}
    before = recorded.dump.read_bytes()
    run = opdiff("mode=replay", "suite=grid", "fail_on=bits")
    assert run.code == 0
    assert {row["case_id"]: row["status"] for row in run.rows} == expected
    assert {row["op_name"] for row in opdiff("mode=replay", f"from_dumps={run.dump}", "ops=add").rows} == {
        "add"
    }
    assert run.dump.read_bytes() == before and not run.dump.with_name("dump.previous.h5").exists()


@pytest.mark.parametrize(("then", "now", "blame"), [("0", "40", "subject"), ("40", "0", "baseline")])
def test_replay_shows_what_changed(opdiff, monkeypatch, then, now, blame):
    monkeypatch.setenv("PLANTED_ULP", then)
    opdiff(PLANTED, "mode=jax-only", "ops=drifting")
    monkeypatch.setenv("PLANTED_ULP", now)
    assert opdiff(PLANTED, "mode=replay").verdicts == {("drifting", "accuracy", blame)}


def test_replay_does_not_judge_an_op_that_the_catalogue_lacks_or_has_changed(opdiff, monkeypatch):
    opdiff(PLANTED, "mode=jax-only", "ops=[healthy,neg,abs]", "inputs=normal", "dtypes=float32")
    monkeypatch.setitem(BUILT_IN, "neg", replace(BUILT_IN["neg"], revision=2))
    rows = {row["op_name"]: row for row in opdiff("mode=replay", "seed=1").rows}
    assert rows["abs"]["status"] == "exact"
    assert rows["neg"]["status"] == rows["healthy"]["status"] == "unsupported"
    assert "revision 1" in rows["neg"]["notes"] and "no healthy" in rows["healthy"]["notes"]


def test_a_new_dump_keeps_the_old_one(opdiff):
    old = opdiff("mode=jax-only", "ops=neg").dump.read_bytes()
    run = opdiff("mode=jax-only", "ops=abs")
    assert run.dump.with_name("dump.previous.h5").read_bytes() == old
    assert sorted(path.name for path in run.dump.parent.iterdir()) == ["dump.h5", "dump.previous.h5"]


def test_inputs_do_not_depend_on_filters(opdiff):
    wide = dump_arrays(opdiff("mode=jax-only", "ops=[neg,exp,reduce_sum]").dump)
    narrow = dump_arrays(opdiff("mode=jax-only", "cases=reduce_sum/default/float32/4099/wide").dump)
    assert len(narrow) == 1 and narrow.items() <= wide.items()


@pytest.mark.parametrize(
    "example",
    [
        "off_by_20 never 0",
        "off_by_20 diff 1",
        "off_by_5 diff 0",
        "off_by_5 bits 1",
        "raises diff 1",
        "healthy bits 0",
        "no_subject bits 0",
    ],
)
def test_fail_on(opdiff, example):
    op, fail_on, code = example.split()
    assert opdiff(PLANTED, f"ops={op}", f"fail_on={fail_on}").code == int(code)


def test_errors_name_their_side_and_their_text_stays_text(opdiff):
    run = opdiff(PLANTED, "ops=[raises,broken_truth,healthy]", "inputs=normal")
    assert run.verdicts == {("raises", "error", "subject"), ("broken_truth", "error", "")}
    assert [row["status"] for row in run.rows] == ["exact", "error", "error"]
    assert "\x1b" not in run.out
    assert r'=HYPERLINK("x") \| \<b>bold\</b>' in markdown(run)


def test_subnormal_flushing_is_one_known_finding(opdiff):
    run = opdiff("ops=[add,log]", "fail_on=diff")
    assert run.code == 0
    assert [(one["cause"], one["known"], one["op_name"]) for one in run.findings] == [
        ("subnormal", "True", "*")
    ]


def test_list_shows_ops_and_exclusions_and_writes_nothing(opdiff):
    run = opdiff("mode=list")
    assert run.code == 0 and not list(run.folder.iterdir())
    assert re.search(r"^exp2 +exp_trig", run.out, re.M)
    assert re.search(r"^broadcast_shapes +\w+", run.out.partition("excluded")[2], re.M)


def test_paths_are_taken_as_typed(opdiff):
    out = "my résults, [v2] =x #1"
    run = opdiff("mode=jax-only", "ops=neg", f"out={out}")
    assert run.code == 0 and (run.folder / out / "dumps/dump.h5").exists()
    assert opdiff("mode=replay", f"out={out}").code == 0


def test_a_multirun_over_filters_ends_in_one_dump(opdiff):
    run = opdiff("-m", "mode=jax-only", "ops=neg,[neg,abs]", "dtypes=float32,bfloat16", "inputs=normal")
    ids = [row["case_id"] for row in run.rows]
    assert len(ids) == len(set(ids)) == 4 and set(dump_arrays(run.dump)) == set(ids)
    assert {row["status"] for row in opdiff("mode=replay").rows} == {"exact"}


def test_a_failed_job_does_not_lose_the_others(opdiff):
    run = opdiff("-m", "mode=jax-only", "ops=exp", "dtypes=int4,float32")
    assert run.code == 2 and "no case matches" in run.err
    assert {row["dtype"] for row in run.table("precision_report.csv")} == {"float32"}


def test_jobs_with_other_settings_keep_a_dump_each(opdiff):
    run = opdiff("-m", "mode=jax-only", "ops=neg", "seed=1,2", "dtypes=float32,bfloat16")
    first, second = (dump_arrays(run.dump.parent / f"seed={seed}/dump.h5") for seed in (1, 2))
    assert first.keys() == second.keys() and first != second
    assert {row["job"] for row in run.rows} == {"seed=1", "seed=2"}
    assert "| op | dtype | seed=1 | seed=2 |" in markdown(run)
