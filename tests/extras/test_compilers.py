"""TensorFlow and torch.compile, for real."""

from tests.runs import PLANTED, Command


def run(folder, *arguments):
    return Command(folder, "cluster=inline", "investigate=0", "inputs=normal", *arguments).finish()


def test_every_tensorflow_path_with_gradients(tmp_path):
    paths = ("eager", "graph", "compiled", "saved_model")
    choice = ("ops=[tanh,dot]", "variants=default", "dtypes=f32", "transforms=[none,grad]")
    rows = run(tmp_path, "-m", "baseline=tf", f"baseline.path={','.join(paths)}", *choice).rows
    assert {(row["baseline"], row["op_name"], row["transform"]) for row in rows} == {
        (f"tf:cpu:{path}", op, transform)
        for path in paths
        for op in ("tanh", "dot")
        for transform in ("none", "grad")
    }
    assert all(row["status"] in ("exact", "close") and row["baseline_ulp"] for row in rows)


def test_lowering_reads_the_module_that_a_graph_wraps(tmp_path):
    rows = run(tmp_path, "mode=lowering", "baseline=tf", PLANTED, "ops=embeds", "lowering.targets=cpu").rows
    assert {(row["subject"], row["constant_bytes"], row["ops_without_source"]) for row in rows} == {
        ("tf:cpu:eager", "2048", "0"),
        ("jax:cpu:jit", "2048", "0"),
    }


def test_torch_compile(tmp_path):
    result = run(tmp_path, "baseline.path=compile", PLANTED, "ops=[healthy,wrong_twin]")
    assert {(row["baseline"], row["torch_missing"]) for row in result.rows} == {
        ("torch:cpu:compile", "False")
    }
    assert result.verdicts == {("wrong_twin", "accuracy", "baseline")}


def test_compiled_pytorch_as_the_subject(tmp_path):
    choice = ("ops=[wrong_twin,cast_there_and_back]", "variants=[default,via_bfloat16]")
    result = run(tmp_path, "framework=torch", "path=compile", PLANTED, *choice)
    assert {(row["subject"], row["baseline"]) for row in result.rows} == {
        ("torch:cpu:compile", "torch:cpu:eager")
    }
    # Both paths share the planted fault, and Inductor drops a rounding to bfloat16.
    assert result.verdicts == {("cast_there_and_back", "value", "subject")}


def test_what_torch_compile_cannot_take_is_unchecked(tmp_path):
    choice = ("ops=[tanh,while_loop]", "variants=default", "dtypes=f32", "transforms=[jvp,grad,grad2]")
    result = run(tmp_path, "framework=torch", "path=compile", "fail_on=diff", *choice)
    assert result.code == 1 and {one["cause"] for one in result.findings} == {"unchecked"}
    judged = [(row["op_name"], row["transform"]) for row in result.rows if not row["unchecked"]]
    assert judged == [("tanh", "grad")]
