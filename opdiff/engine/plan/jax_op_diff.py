"""A dump of jax-op-diff, rewritten as one of opdiff's for the time of a replay."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from opdiff.cases import DTYPES, Case, dtype_of
from opdiff.cases.case import shape_label
from opdiff.judge import Status
from opdiff.ops.catalogue import BUILT_IN
from opdiff.ops.jax_op_diff import PARTS, UNDESCRIBED
from opdiff.scratch import scratch_folder
from opdiff.store import Outcome, Record, ShardWriter, Site
from opdiff.store.hdf5 import Hdf5File
from opdiff.store.jax_op_diff import FORMAT, JaxOpDiffDump, TheirCase
from opdiff.store.merge import merge

_WRAPPED_CATEGORIES = ("shape", "indexing", "bitwise", "unmapped")
_WRAPPED_OPS = (
    *("eig", "householder_product", "lu_pivots_to_permutation", "approx_max_k", "approx_min_k"),
    *("reduce_and", "reduce_or", "reduce_xor"),
)
_SITE = Site("jax:unknown:jit", "unknown", "", "")
_CASES_IN_MEMORY = 64


@contextmanager
def in_our_format(path: Path) -> Iterator[Path]:
    with Hdf5File(path) as file:
        is_theirs = file.format == FORMAT
    if not is_theirs:
        yield path
        return
    with scratch_folder() as folder:
        shards: list[Path] = []
        with JaxOpDiffDump(path) as dump:
            records = _records(dump)
            while some := list(islice(records, _CASES_IN_MEMORY)):
                shards.append(Path(folder, f"{len(shards)}.h5"))
                with ShardWriter(Path(folder)) as writer:
                    for record in some:
                        writer.add(record)
                    writer.write(shards[-1], {}, b"")
        merge(shards, Path(folder, "dump.h5"), {"subject": {"written by": "jax-op-diff"}})
        yield Path(folder, "dump.h5")


def _records(dump: JaxOpDiffDump) -> Iterator[Record]:
    seen = Counter[Case]()
    for theirs in dump.cases():
        if theirs.dtype not in DTYPES:
            raise dump.damage(f"a case has the dtype {theirs.dtype!r}")
        record = _record(theirs)
        seen[record.case] += 1
        # Complex inputs are complex64 under each of their dtypes.
        repeat = f"_{seen[record.case]}" if seen[record.case] > 1 else ""
        yield replace(record, case=replace(record.case, inputs=f"normal{repeat}"))


def _record(theirs: TheirCase) -> Record:
    """The first variant of each op has jax-op-diff's parameters."""
    op = PARTS.get(theirs.op) or BUILT_IN.get(theirs.op)
    dims = [array.shape for array in theirs.inputs] or [()]
    shape = shape_label(
        dims[:1] if len(set(dims)) == 1 and (op is None or op.pointwise or len(dims) == 1) else dims
    )
    inputs, outcome = (
        tuple(one[None] for one in theirs.inputs),
        Outcome(Status.RECORDED, (theirs.output[None],)),
    )
    if op is None or not inputs or theirs.category in _WRAPPED_CATEGORIES or theirs.op in _WRAPPED_OPS:
        case = Case(theirs.op, "default", theirs.dtype, shape, "normal")
        return Record(case, theirs.category, "{}", UNDESCRIBED, _SITE, inputs, outcome)
    variant = op.variants[0].name
    case = Case(op.name, variant, dtype_of(inputs[0]).name, shape, "normal")
    return Record(case, theirs.category, op.stored_params(variant), op.revision, _SITE, inputs, outcome)
