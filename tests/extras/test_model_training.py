"""Real training code is quiet, unless its weights are too narrow to move."""

import linecache

import pytest

import opdiff
from tests.models.training import equinox_model, flax_model, program

pytestmark = pytest.mark.parametrize("model", [flax_model, equinox_model])


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("part", ["loss", "step"])
def test_it_is_quiet(model, precision, part):
    fn, args = program(model, precision, part)
    table = opdiff.explain(fn, *args, grad=part == "loss")
    notes = table.schema.metadata[b"notes"].decode()
    assert not table.to_pylist() and "Not judged" not in notes and "no line was found" not in notes


def test_bfloat16_weights_lose_their_updates(model):
    fn, args = program(model, "bfloat16", "step")
    (finding,) = opdiff.explain(fn, *args).to_pylist()
    path, _, line = finding["source"].rpartition(":")
    assert "# culprit" in linecache.getline(path, int(line))
    assert (finding["function"], finding["dtype"]) == ("optax.apply_updates", "bfloat16")
    assert "swallows the update of 8" in finding["detail"] and "output[0]." in finding["detail"]
