"""`mode=report`: the stored results of a folder, reviewed again without running anything."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opdiff.engine.plan.workload import FINDING_TYPES
from opdiff.errors import Refusal, first_line
from opdiff.report.files import RESULTS_NAME, attached
from opdiff.report.known import Known
from opdiff.report.known_file import parse_known
from opdiff.report.migration import upgraded
from opdiff.report.review import Review, review
from opdiff.report.tables import INVESTIGATIONS_KEY, KNOWN_KEY, PROVENANCE_KEY


def stored_reviews(folder: Path, known: Sequence[Known], with_stored_entries: bool) -> list[Review]:
    path = folder / RESULTS_NAME
    if not path.is_file():
        raise Refusal(
            f"there are no results in {folder}. Run a sweep first, or point out= or report_dir= at some."
        )
    try:
        table = pq.read_table(path, page_checksum_verification=True)
        provenance, investigations, entries = (
            json.loads(table.schema.metadata[key]) for key in (PROVENANCE_KEY, INVESTIGATIONS_KEY, KNOWN_KEY)
        )
        table = upgraded(table)
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise Refusal(f"the results {path} are damaged, or not opdiff's: {first_line(error)}") from error
    reviews, files = [], attached(folder)
    for job, origin in provenance.items():
        stored = parse_known(entries[job].encode(), "stored with the results") if with_stored_entries else []
        reviews.append(
            review(job, table.filter(pc.equal(table["job"], job)), [*known, *stored], origin, FINDING_TYPES)
        )
        reviews[-1].files.update(files)
        for finding in reviews[-1].findings:
            finding.cells.update(investigations.get(finding.key, {}))
    return reviews
