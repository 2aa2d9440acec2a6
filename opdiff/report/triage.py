"""What a report says first and last: the two sides, one story for each op, and the verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import pyarrow.compute as pc

from opdiff.judge import FAILURES, Blame, Cause, Reach, Status
from opdiff.judge.fault import OF_ONE_OP
from opdiff.judge.question import is_torch
from opdiff.report.findings import CAUSES, Finding
from opdiff.report.ports import CATEGORY as PORT
from opdiff.report.review import Review
from opdiff.report.schema import Row, rows_of
from opdiff.settings import FRAMEWORKS, Mode

_PACKAGES = {"tf": "tensorflow"}
_SIDES = ("subject", "baseline")
WORSE, BETTER, CHANGED, NEW = "got worse", "got better", "only changed", "is new"
_TREND_ORDER = (WORSE, NEW, CHANGED, BETTER)


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def is_replay(review: Review) -> bool:
    return bool(review.provenance.get("mode") == Mode.REPLAY)


def has_trends(review: Review) -> bool:
    """Whether an op can have got worse, as it cannot against the dump of another framework."""
    rows = (one.row for one in review.findings if one.row["baseline"] and not one.row["source"])
    row = next(rows, None)
    return is_replay(review) and not (row and is_torch(row["subject"]) != is_torch(row["baseline"]))


def sides(review: Review) -> list[str]:
    """A line for the subject, and one for what it was held to."""
    roles = ("now", "in the dump") if is_replay(review) else _SIDES
    lines = []
    for side, role in zip(_SIDES, roles, strict=True):
        if row := first_with(review, side):
            framework = row[side].partition(":")[0]
            version = review.provenance.get(side, {}).get(_PACKAGES.get(framework, framework), "")
            device = f"on {row[f'{side}_device']}" if row[f"{side}_device"] else ""
            parts = (FRAMEWORKS.get(framework, framework), version, device, f"({row[side]})")
            variables = _own_variables(review, side) if is_replay(review) else ""
            lines.append(f"{role}: {' '.join(filter(None, (*parts, variables)))}")
    if len(lines) == 1 and review.provenance.get("mode") == Mode.ACCURACY:
        lines.append("baseline: none, so it is held to results in higher precision")
    return lines


def _own_variables(review: Review, side: str) -> str:
    """The environment's variables that the other side has otherwise, which may be all that has changed."""
    ours, theirs = (review.provenance.get(one, {}) for one in sorted(_SIDES, key=lambda one: one != side))
    own = [
        f"{name}={one}" for name, one in ours.items() if name.isupper() and one and theirs.get(name) != one
    ]
    return f"with {', '.join(own)}" if own else ""


def first_with(review: Review, side: str) -> Row | None:
    """Of the commonest runner. A chain's baseline, for one, is not the job's."""
    table = review.table.select([side, f"{side}_device"])
    runners = [one for one in pc.value_counts(table[side]).to_pylist() if one["values"]]
    if not runners:
        return None
    commonest = max(runners, key=lambda one: one["counts"])["values"]
    return next(rows_of(table.filter(pc.equal(table[side], commonest)).slice(0, 1)))


def stories(findings: Sequence[Finding]) -> list[list[Finding]]:
    """The findings of each op, or of each line of a model, in their order."""
    by_place = defaultdict(list)
    for finding in findings:
        by_place[
            finding.row["job"], finding.row["source"], finding.row["op_name"], finding.row["transform"]
        ].append(finding)
    return list(by_place.values())


def trend(story: Sequence[Finding]) -> str:
    """Since a dump. An op that got worse in any way got worse."""
    if not (blames := {one.fault.blame for one in story if not one.has_no_baseline}):
        return NEW
    return WORSE if Blame.SUBJECT in blames else BETTER if Blame.BASELINE in blames else CHANGED


def own_trend(finding: Finding) -> str:
    """In a job that has trends. A finding that describes no change of one op's results has none."""
    row = finding.row
    is_change = row["baseline"] and row["category"] != PORT
    return trend([finding]) if is_change and finding.fault.diagnosis in OF_ONE_OP else ""


def order_of(reviews: Sequence[Review]) -> Callable[[Finding], tuple[float, ...]]:
    """A key for their findings. In a replay, what got worse leads, with the gravest first."""
    replays = {one.job for one in reviews if has_trends(one)}

    def order(finding: Finding) -> tuple[float, ...]:
        change, cause = own_trend(finding) if finding.row["job"] in replays else "", finding.fault.cause
        tier = finding.known is not None, cause is Cause.UNCHECKED, _TREND_ORDER.index(change or WORSE)
        # A model's lines are ranked already, by what they do to its outputs.
        is_ranked = not change or finding.row["equation"] is not None
        gravity = (0, 0) if is_ranked else (CAUSES.index(cause), -(finding.largest_ulp or 0))
        return *tier, *gravity, *finding.rank

    return order


def verdict(review: Review) -> str:
    """In one sentence."""
    lines = review.not_checked()
    if review.conclusion:
        return review.conclusion + (f" {count(len(lines), 'thing')} went unchecked." if lines else "")
    fresh = [one for one in review.findings if not one.known]
    judged = sum(review.counts[one] for one in (Status.EXACT, Status.CLOSE, Status.DIFF, Status.KNOWN))
    unchecked = f", but {count(len(lines), 'thing')} went unchecked" if lines else ""
    if not (fresh or judged):
        recorded = review.counts[Status.RECORDED]
        return (
            f"Nothing was judged: {count(recorded, 'case')} only recorded."
            if recorded
            else "Nothing was judged."
        )
    if not fresh:
        return (
            f"No {'new ' if review.findings else ''}finding in the {count(judged, 'case')} judged{unchecked}."
        )
    if fresh[0].row["source"]:
        which = f"the first of {len(fresh)} findings" if fresh[1:] else "the only finding"
        return f"Start at {fresh[0].row['source']}, {which}{unchecked}."
    if has_trends(review):
        trends = list(map(trend, stories(fresh)))
        parts = [f"{trends.count(one)} {one}" for one in (WORSE, BETTER, CHANGED)]
        parts += [f"{trends.count(NEW)} had no result in it to compare with"] if NEW in trends else []
        return f"Of the ops that differ from the dump, {', '.join(parts)}{unchecked}."
    return f"{'; '.join(_by_side(fresh))}{unchecked}."


def _by_side(findings: Sequence[Finding]) -> list[str]:
    def ops(some: Sequence[Finding]) -> int:
        return len({one.row["op_name"] for one in some})

    parts = []
    for side in (Blame.SUBJECT, Blame.BASELINE):
        if wrong := [one for one in findings if one.fault.blame in (side, Blame.BOTH)]:
            ordinary = ops([one for one in wrong if one.fault.reach is Reach.ORDINARY])
            verb = "fails" if all(one.fault.cause in FAILURES for one in wrong) else "is wrong"
            # Stored results may have no reach.
            tame = f" ({ordinary} on ordinary inputs)" if any(one.fault.reach for one in wrong) else ""
            parts.append(f"{wrong[0].runner_name(side)} {verb} in {count(ops(wrong), 'op')}{tame}")
    if others := [one for one in findings if one.fault.blame in (Blame.NEITHER, Blame.UNKNOWN)]:
        parts.append(f"{count(ops(others), 'op')} with no side to blame")
    return parts
