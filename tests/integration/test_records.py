import re
from dataclasses import replace

import pytest

from opdiff.cases.dtypes import DTYPES
from opdiff.engine.kinds.selection import plan
from opdiff.ops.catalogue import BUILT_IN, by_name
from opdiff.ops.record import MalformedOp, Variant
from opdiff.ops.shapes import Shapes
from opdiff.settings import Limits, Selection, Suite

LIMITS = Limits(10**6, 2**27, 0, 0)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("category", "Exp Trig"),
        ("truth", "exp"),
        ("exact", "no_such_function"),
        ("exact", None),
        ("rule", 16),
        ("dtypes", ("float33",)),
        ("shapes", Shapes(("4 by 4",))),
        ("variants", (Variant(), Variant())),
        ("revision", 0),
    ],
)
def test_a_malformed_record_names_the_op_and_the_field(field, value):
    with pytest.raises(MalformedOp, match=f'op "exp", field "{field}'):
        replace(BUILT_IN["exp"], **{field: value})


def test_two_ops_cannot_share_a_name():
    with pytest.raises(MalformedOp, match='op "exp", field "name"'):
        by_name([BUILT_IN["exp"], replace(BUILT_IN["log"], name="exp")])


def test_quick_touches_every_op_and_full_every_dtype():
    quick, full = (plan(Selection(suite), BUILT_IN, LIMITS) for suite in (Suite.QUICK, Suite.FULL))
    assert {case.op for case in quick} == {name for name, op in BUILT_IN.items() if not op.in_library}
    assert {case.dtype_name for case in full} == set(DTYPES)
    assert len({case.id for case in full}) == len(full)
    assert all(re.fullmatch(r"[a-z0-9_/.]+", case.id) for case in full)
