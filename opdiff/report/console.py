"""The summary of a job on the terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from opdiff.judge import Reach, Status
from opdiff.report import triage
from opdiff.report.findings import Finding, op_label
from opdiff.report.paths import shortener
from opdiff.report.profiles import summaries
from opdiff.report.published import TPUS, far_worse, worse_on_tpu
from opdiff.report.review import Review, previewed_chips
from opdiff.report.schema import Row
from opdiff.terminal import Terminal, aligned

_MOST_DTYPES = 2
_MOST_LINES, _FEWEST_STORIES, _MOST_NAMES = 40, 12, 16
_LATER_LINES = 2
"""They name the dump and the reports."""
_MOST_REMARKS = _MOST_UNCHECKED = 12


def summarise(review: Review, terminal: Terminal) -> None:
    """Within `_MOST_LINES` for a sweep. The files have every finding."""
    fresh = [finding for finding in review.findings if not finding.known]
    fresh.sort(key=triage.order_of([review]))
    shorten = shortener(review.places)
    heading = triage.count(len(fresh), "finding")
    heading += f", {len(unchecked)} unchecked" if (unchecked := review.not_checked()) else ""
    head = [
        *_plain_lines(triage.sides(review)),
        (f"{review.job}: {heading}" if review.job else heading, "bold"),
    ]
    body, conventions, tail = _plain_lines(_in_full(fresh, shorten)), _conventions(review), _closing(review)
    room = _MOST_LINES - _LATER_LINES - len(head) - len(tail)
    if len(body) + len(conventions) > room and conventions:
        conventions = [
            (f"{triage.count(len(conventions) - 2, 'known convention')}, which the reports list.", "")
        ]
    if len(body) + len(conventions) > room and not any(one.row["source"] for one in fresh):
        body = _plain_lines(_in_short(review, fresh, max(room - len(conventions), _FEWEST_STORIES)))
    for text, style in (
        *head,
        *body,
        *_plain_lines(review.notes),
        *conventions,
        *tail,
        *_plain_lines(review.products),
    ):
        terminal.say(shorten(text), style)


Line = tuple[str, str]
"""With its style."""


def _plain_lines(texts: Iterable[str]) -> list[Line]:
    return [(text, "") for text in texts]


def _section(title: str, texts: Iterable[str]) -> list[Line]:
    lines = _plain_lines(texts)
    return [("", ""), (title, "bold"), *lines] if lines else []


def _in_full(findings: Sequence[Finding], shorten: Callable[[str], str]) -> Iterator[str]:
    groups = _grouped(findings)
    rows = [list(map(shorten, _cells(group))) for group in groups]  # Before their widths are taken.
    for group, line in zip(groups, aligned(rows), strict=True):
        yield line
        yield from (f"    {detail}" for detail in group[0].details)


def _in_short(review: Review, findings: Sequence[Finding], room: int) -> Iterator[str]:
    """A line for each of the first ops, and then only the names of the others."""
    stories = triage.stories(findings)
    has_trends = triage.has_trends(review)
    told = stories if len(stories) <= room else stories[: room - len(Reach)]
    rows = [_cells(_grouped(story)[0]) for story in told]
    for story, line in zip(told, aligned(rows), strict=True):
        more = len(_grouped(story)) - 1
        lead = f"{triage.trend(story):<13}" if has_trends else ""
        yield f"{lead}{line}{f' [+{more} more]' if more else ''}"
    others = defaultdict(list)
    for story in stories[len(told) :]:
        reach = min((one.fault.reach for one in story), key=lambda one: one.rank)
        others[triage.trend(story) if has_trends else f"on {reach or 'other'} inputs"].append(
            story[0].row["op_name"]
        )
    for what, names in others.items():
        names = list(dict.fromkeys(names))
        rest = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        yield f"Also {what}: {', '.join(names[:_MOST_NAMES])}{rest}"


def _conventions(review: Review) -> list[Line]:
    shipped = [one for one in review.findings if one.known and one.known.shipped]
    by_reason = {one.known.reason: one for one in reversed(shipped) if one.known}
    examples = (
        f"{reason} Example: {one.row['op_name']} {one.summary}" for reason, one in reversed(by_reason.items())
    )
    return _section("Known conventions", examples)


def _on_tpus(review: Review) -> Iterator[str]:
    worse = worse_on_tpu([review]) if "tpu" in previewed_chips(review.table) else []
    for tpu, name in TPUS.items():
        if ops := [f"{row['op']} {row['dtype']} {row[tpu]:g}" for row in worse if far_worse(row, tpu)]:
            yield f"{name}, in ULP: {', '.join(ops)}"


def _closing(review: Review) -> list[Line]:
    remarks, unchecked = review.remarks(), review.not_checked()
    warnings = [f"not checked: {line}" for line in unchecked[:_MOST_UNCHECKED]]
    if more := len(unchecked[_MOST_UNCHECKED:]):
        warnings.append(f"not checked: {more} more, which the reports list")
    warnings += [
        f"stale: {one.origin} no longer applies, since its cases pass ({one.reason})" for one in review.stale
    ]
    counts = ", ".join(f"{review.counts[status]} {status}" for status in Status if review.counts[status])
    has_findings = any(not one.known for one in review.findings)
    known = triage.count(sum(bool(one.known) for one in review.findings), "known finding")
    return [
        *_section(
            f"Remarks on {triage.count(len(remarks), 'lowered program')}",
            aligned(remarks[:_MOST_REMARKS], widest=60),
        ),
        *_section(
            "Largest errors over float32 bit patterns",
            aligned([_sweep_cells(row) for row in summaries([review])]),
        ),
        *_section("Far worse on a TPU, by the figures that the JAX project publishes", _on_tpus(review)),
        *((text, "yellow") for text in warnings),
        ("", ""),
        (f"{triage.count(len(review.table), 'case')}: {counts}. {known}.", ""),
        (triage.verdict(review), "bold"),
        *_plain_lines(["Open precision_report.html, which has every finding."] if has_findings else []),
    ]


def _sweep_cells(row: Row) -> list[str]:
    worst = "" if row["max_ulp"] is None else f"{row['max_ulp']:.4g} ULP at {row['worst_input']:.9g}"
    return [op_label(row), row["runner"], worst, row["coverage"], row["failures"]]


def _grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """One line serves all variants and dtypes that have an op's fault."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.group].append(finding)
    return list(groups.values())


def _cells(group: Sequence[Finding]) -> list[str]:
    tamest = [one for one in group if one.fault.reach is group[0].fault.reach]
    example = next((finding for finding in tamest if finding.row["dtype"] == "float32"), group[0])
    dtypes = list(dict.fromkeys(finding.row["dtype"] for finding in (example, *group)))
    shown = ",".join(dtypes) if len(dtypes) <= _MOST_DTYPES else f"{dtypes[0]} +{len(dtypes) - 1}"
    return example.line(shown)
