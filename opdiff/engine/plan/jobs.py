"""From the settings of a multirun to jobs: what shares a dump, and which folders each writes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from opdiff.errors import Refusal
from opdiff.settings import Selection, Settings


@dataclass(frozen=True)
class Job:
    """Settings that differ only in their selection are one job, with one dump."""

    label: str
    settings: Settings
    selections: tuple[Selection, ...]
    dump_dir: Path

    @property
    def shard_dir(self) -> Path:
        """The folder for its shards. They lie beside the dump, so that a rename can put the dump in place."""
        return self.dump_dir if self.settings.dump else self.settings.report_dir


def group_jobs(points: Sequence[Settings]) -> list[Job]:
    if len({(point.cluster, point.accept) for point in points}) > 1:
        raise Refusal(
            "the jobs of a multirun share one cluster and one accept= file, so those cannot be swept."
        )
    groups: dict[Settings, list[Settings]] = {}
    for point in points:
        groups.setdefault(replace(point, selection=Selection(), swept=()), []).append(point)
    sharers = Counter(settings.dump_dir.resolve() for settings in groups if settings.dump)
    jobs = []
    for settings, members in groups.items():
        common = [choice for choice in members[0].swept if all(choice in member.swept for member in members)]
        label = ",".join(common or members[0].swept) if len(groups) > 1 else ""
        own_folder = quote(label, safe="=,") if sharers[settings.dump_dir.resolve()] > 1 else ""
        selections = tuple(dict.fromkeys(member.selection for member in members))
        jobs.append(Job(label, settings, selections, settings.dump_dir / own_folder))
    return jobs
