"""From a selection to the cases that it means."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice, product

from opdiff.cases import NO_TRANSFORM, Case
from opdiff.cases.case import parse_shape
from opdiff.engine.index.resolve import NothingSelected, is_allowed, resolved
from opdiff.engine.kinds.indexing import names_of
from opdiff.errors import Refusal
from opdiff.names import fold, is_shape, matches
from opdiff.ops.record import Op, Variant
from opdiff.ops.transforms.transformed import TRANSFORMS, transformed
from opdiff.settings import Limits, Selection, Suite
from opdiff.store import Entry

GRID_DTYPES = ("float32", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def check_names(
    selection: Selection, ops: Mapping[str, Op], stored: Mapping[Case, str] | None = None
) -> Selection:
    """The selection with its patterns resolved to names. `stored` cases may have other names."""
    in_dump = dict.fromkeys((case.op, case.variant, category) for case, category in (stored or {}).items())
    return resolved(selection, names_of(ops), in_dump)


def chosen_ops(selection: Selection, ops: Mapping[str, Op]) -> list[Op]:
    return [
        op
        for op in ops.values()
        if is_allowed(op.name, selection.ops) and is_allowed(op.category, selection.categories)
    ]


def plan(selection: Selection, ops: Mapping[str, Op], limits: Limits) -> list[Case]:
    """The catalogue's cases, with those of one program next to each other."""
    selection = check_names(selection, ops)
    named = [
        name for name in TRANSFORMS[1:] if any(fold(one).endswith(f"/{name}") for one in selection.cases)
    ]
    usual = ["grad"] if selection.suite is Suite.LIBRARY else []
    cases = (
        case
        for plain in chosen_ops(selection, ops)
        if _is_in_suite(plain, selection)
        for transform in selection.transforms or dict.fromkeys([NO_TRANSFORM, *usual, *named])
        if (op := transformed(plain, transform))
        for case in _cases_of(op, transform, selection, limits)
    )
    return _within_limits(list(islice(cases, limits.cases + 1)), selection, limits, "")


def _is_in_suite(op: Op, selection: Selection) -> bool:
    """An op that a filter names is in any suite."""
    is_named = op.in_library and any("." in one.split("/")[0] for one in selection.cases)
    if selection.ops or is_named or selection.suite is Suite.FULL or (op.in_library and selection.categories):
        return True
    return op.in_library == (selection.suite is Suite.LIBRARY)


def narrow(
    stored: Mapping[Case, str], selection: Selection, ops: Mapping[str, Op], limits: Limits
) -> list[Case]:
    """The cases of a dump, given with their categories, that pass the filters. The suite plays no part."""
    selection = check_names(selection, ops, stored)
    cases = [
        case
        for case in stored
        if is_allowed(case.op, selection.ops)
        and is_allowed(stored[case], selection.categories)
        and is_allowed(case.variant, selection.variants)
        and is_allowed(case.dtype_name, selection.dtypes)
        and is_allowed(case.inputs, selection.inputs)
        and is_allowed(case.transform, selection.transforms)
        and (not selection.shapes or matches(case.shape, selection.shapes))
        and (not selection.cases or matches(case.id, selection.cases))
    ]
    return _within_limits(cases, selection, limits, " in the dump")


def too_many_cases(limits: Limits) -> Refusal:
    return Refusal(f"more than {limits.cases} cases are selected. Narrow the filters or raise limits.cases.")


def check_size(entry: Entry, limits: Limits, key: str) -> None:
    """The limit is on one draw, as it was when the case was planned."""
    size, limit = sum(ref.size // max(ref.shape[0], 1) for ref in entry.inputs), getattr(limits, key)
    if size > limit:
        raise Refusal(
            f"{entry.case.id} in the dump has {size} bytes of operands, more than {limit}. "
            f"Filter it out or raise limits.{key}."
        )


def _within_limits(cases: list[Case], selection: Selection, limits: Limits, where: str) -> list[Case]:
    if len(cases) > limits.cases:
        raise too_many_cases(limits)
    if not cases:
        filters = {key: names for key, names in vars(selection).items() if names and key != "suite"}
        text = " ".join(
            f"{key}={','.join(names[:4])}{',...' if names[4:] else ''}" for key, names in filters.items()
        )
        raise NothingSelected(f"no case{where} matches {text}. `opdiff mode=list` shows what each op takes.")
    return cases


def _cases_of(op: Op, transform: str, selection: Selection, limits: Limits) -> Iterator[Case]:
    if selection.cases and not any(_may_name(op, pattern) for pattern in selection.cases):
        return
    # A case id names its own variant, dtype and shape, so it is looked for among all of them.
    suite = None if selection.cases else selection.suite
    for variant in chosen_variants(op, selection):
        for dtype, shape in product(
            _dtypes(op, variant, selection, suite), _shapes(op, variant, selection, suite)
        ):
            program = Case(op.name, variant.name, dtype, shape, "normal", transform)
            size = op.operand_bytes(program)
            if size > limits.case_bytes:
                raise Refusal(
                    f"{program.id} has {size} bytes of operands, more than {limits.case_bytes}. "
                    "Choose a smaller shape or raise limits.case_bytes."
                )
            families = selection.inputs or (("normal",) if suite is Suite.GRID else ())
            cases = (
                replace(program, inputs=family)
                for family in op.families(program)
                if is_allowed(family, families)
            )
            yield from (case for case in cases if not selection.cases or matches(case.id, selection.cases))


def _may_name(op: Op, pattern: str) -> bool:
    first = pattern.split("/")[0]
    return "*" in first or matches(op.name, [first])


def chosen_variants(op: Op, selection: Selection) -> list[Variant]:
    suite = None if selection.cases else selection.suite
    if selection.variants:
        return [variant for variant in op.variants if variant.name in selection.variants]
    if suite is Suite.GRID:
        return [op.variants[0]] if op.shapes.grid else []
    if suite is Suite.QUICK or (suite is Suite.LIBRARY and not op.in_library):
        return [op.variants[0], *(variant for variant in op.variants[1:] if variant.quick)]
    return list(op.variants)


def _dtypes(op: Op, variant: Variant, selection: Selection, suite: Suite | None) -> list[str]:
    taken = variant.dtypes or op.dtypes
    if selection.dtypes or suite in (None, Suite.FULL):
        return [name for name in taken if is_allowed(name, selection.dtypes)]
    wanted = GRID_DTYPES if suite is Suite.GRID and set(GRID_DTYPES) & set(taken) else op.quick_dtypes
    return [name for name in wanted if name in taken] or [taken[0]]


def _shapes(op: Op, variant: Variant, selection: Selection, suite: Suite | None) -> list[str]:
    shapes = variant.shapes or op.shapes
    if suite and not selection.shapes:
        return list(shapes.of(suite) or shapes.quick)
    ids = [pattern.split("/") for pattern in selection.cases if _may_name(op, pattern)]
    typed = [*selection.shapes, *(parts[3] for parts in ids if len(parts) > 3)]
    unlisted = [one for one in typed if is_shape(one) and shapes.accepts and shapes.accepts(parse_shape(one))]
    candidates = dict.fromkeys([*shapes.listed, *unlisted])
    return [label for label in candidates if not selection.shapes or matches(label, selection.shapes)]
