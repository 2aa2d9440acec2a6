"""The catalogue against the installed JAX, and against the tool that opdiff replaces."""

import csv
import importlib
import inspect
import typing
from pathlib import Path

from jax import lax

from opdiff.ops.catalogue import BUILT_IN, EXCLUDED, LIBRARY_EXCLUDED, SAME_AS
from opdiff.ops.library.table import MODULES

# These three give tokens or shapes.
NO_ARRAY = {"after_all", "broadcast_shapes", "conv_dimension_numbers"}


def public_functions(module):
    """Type aliases are callable too, and primitives are not."""
    members = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    return {
        name
        for name, member in members.items()
        if callable(member) and not inspect.isclass(member) and typing.get_origin(member) is None
    }


LAX, LINALG = public_functions(lax), public_functions(lax.linalg)
FUNCTIONS = LAX | {f"linalg.{name}" for name in LINALG}


def qualified(name):
    return f"linalg.{name}" if name in LINALG - LAX else name


COVERED = {qualified(name) for op in BUILT_IN.values() if op.jax for name in (op.name, *op.covers)}


def test_functions_are_told_from_other_members():
    assert {"add", "scan", "linalg.qr"} <= FUNCTIONS
    assert not {"add_p", "Precision", "PrecisionLike", "linalg"} & FUNCTIONS


def test_every_function_is_covered_or_excluded():
    assert sorted(FUNCTIONS - COVERED - set(EXCLUDED)) == []


def test_no_function_is_both():
    assert sorted(COVERED & set(EXCLUDED)) == []


def test_every_exclusion_gives_a_reason():
    assert [name for name, reason in EXCLUDED.items() if len(reason.split()) < 3] == []


def test_every_op_of_jax_op_diff_keeps_its_name_and_category():
    lines = (Path(__file__).parents[1] / "data" / "jax_op_diff_ops.csv").read_text().splitlines()
    theirs = {row["op"]: row["category"] for row in csv.DictReader(lines[1:])}
    assert len(theirs) == 173
    expected = {name: category for name, category in theirs.items() if name not in NO_ARRAY}
    assert {name: BUILT_IN[name].category for name in theirs if name in BUILT_IN} == expected
    assert set(EXCLUDED) >= NO_ARRAY
    assert {op.name for op in BUILT_IN.values() if op.shapes.grid} <= set(theirs)


LIBRARY = {
    f"{start}.{name}"
    for start, (module, _) in MODULES.items()
    for name in public_functions(importlib.import_module(module))
}
IN_LIBRARY = {name for op in BUILT_IN.values() if op.in_library for name in (op.name, *op.aliases)} | set(
    SAME_AS
)


def test_every_function_of_the_library_is_covered_or_excluded():
    assert {"jnp.var", "jnp.fft.rfft", "jax.scipy.linalg.expm"} <= LIBRARY
    assert sorted(LIBRARY - IN_LIBRARY - set(LIBRARY_EXCLUDED)) == []
    assert sorted(IN_LIBRARY & set(LIBRARY_EXCLUDED)) == []
    assert [name for name, reason in LIBRARY_EXCLUDED.items() if len(reason.split()) < 3] == []
    assert set(SAME_AS.values()) <= set(BUILT_IN)
