"""Moving over from jax-op-diff: its flags, and dumps in its format."""

import h5py
import ml_dtypes
import numpy as np

from opdiff.cli.jax_op_diff import translate

ON_CPU = ("--jax-backend", "cpu", "--torch-device", "cpu")


def write_their_dump(path, cases):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["format"] = "jax-op-diff-h5-v1"
        for number, (op, category, dtype, arrays) in enumerate(cases):
            group = file.create_group(f"{number:06}")
            group.attrs.update(op_name=op, category=category, dtype=dtype)
            for name, array in arrays.items():
                if array.dtype != ml_dtypes.bfloat16:
                    group[name] = array
                    continue
                group[name] = array.reshape(-1).view(np.uint8)
                group[name].attrs.update(original_dtype="bfloat16", original_shape=array.shape)


def test_its_flags_run_its_sweep_and_write_to_its_paths(opdiff):
    run = opdiff(*translate(["--mode", "compare", *ON_CPU, "--ops", "add", "exp", "--dtypes", "bfloat16"]))
    assert len(run.rows) == 22 and {"scalar", "512x512"} <= {row["shape"] for row in run.rows}
    assert run.dump.exists() and all(row["all_close"] == "True" for row in run.rows)
    assert {"mode=accuracy", "backend=gpu", "dump=false"} <= set(
        translate(["--mode", "jax-precision", "--no-dump"])
    )


def test_its_dumps_replay(opdiff, tmp_path):
    x = np.array([[4, 1], [1, 3]], np.float32)
    half = x.astype(ml_dtypes.bfloat16)
    cases = [
        (
            "clamp",
            "comparison",
            "float32",
            {"input_lo": x * 0 + 2, "input_x": x, "input_hi": x * 0 + 3, "jax_output": x.clip(2, 3)},
        ),
        ("integer_pow", "basic", "bfloat16", {"input_x": half, "jax_output": half * half * half}),
        ("svd", "linalg", "float32", {"input_x": x, "jax_output": np.linalg.svd(x)[1]}),
        ("eigh", "linalg", "float32", {"input_x": x, "jax_output": -np.linalg.eigh(x)[1]}),
        ("exp", "exp_trig", "float32", {"input_x": x, "jax_output": np.exp(x) + 1}),
        ("pad", "shape", "float32", {"input_x": x, "jax_output": x}),
        ("=cmd|<b>/..", "basic", "float32", {"input_x": x, "jax_output": x}),
    ]
    write_their_dump(tmp_path / "theirs/dump.h5", cases)
    run = opdiff(*translate(["--mode", "replay", "--from-dumps", "theirs", *ON_CPU[:2]]))
    statuses = [row["status"].replace("close", "exact") for row in run.rows]
    assert statuses == [*["exact"] * 4, "diff", "unsupported", "unsupported"]
    unchecked = {(row["op_name"], "unchecked", "") for row in run.rows[5:]}
    assert run.verdicts == {("exp", "accuracy", "baseline"), *unchecked}
    assert "ran pad through a wrapper" in run.rows[5]["notes"]
    assert run.rows[6]["op_name"].startswith("'=")


def test_one_that_links_out_of_itself_is_refused(opdiff, tmp_path):
    write_their_dump(path := tmp_path / "dump.h5", [])
    with h5py.File(path, "a") as file:
        file["case"] = h5py.ExternalLink("other.h5", "/")
    opdiff("mode=replay", f"from_dumps={path}").refused("links out of itself")
