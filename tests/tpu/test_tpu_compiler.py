"""libtpu's compiler, for real."""

from tests.runs import Command


def test_the_tpu_compiler_takes_and_refuses(tmp_path):
    choice = ("ops=[exp,psum,ragged_all_to_all,eig]", "variants=default", "dtypes=f32", "inputs=normal")
    lowering = ("mode=lowering", "lowering.targets=cpu", "lowering.tpu=v5e")
    rows = Command(tmp_path, "cluster=inline", "investigate=0", *lowering, *choice).finish().rows
    assert {row["op_name"]: row["status"] for row in rows} == {
        "exp": "recorded",
        "psum": "recorded",
        "ragged_all_to_all": "recorded",
        "eig": "unsupported",
    }
    assert any("refused by the TPU compiler" in row["notes"] for row in rows)
