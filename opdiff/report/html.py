"""The report as one HTML file that works offline."""

import json
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from opdiff.report.html_data import report_data
from opdiff.report.review import Review

_SCRIPTS = (
    "dom.js",
    "address.js",
    "place.js",
    "code.js",
    "findings.js",
    "charts.js",
    "tables.js",
    "op.js",
    "main.js",
)


def write_html(path: Path, reviews: Sequence[Review]) -> None:
    page = files("opdiff.report") / "page"
    parts = {
        "style": (page / "report.css").read_text("utf-8"),
        "script": "\n".join((page / name).read_text("utf-8") for name in _SCRIPTS),
        "plotly": (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        # With no `<`, no text of a user's can end the element. The script only ever shows it as text.
        "data": json.dumps(report_data(reviews), separators=(",", ":"), allow_nan=False).replace(
            "<", "\\u003c"
        ),
    }
    template = (page / "report.html").read_text("utf-8")
    path.write_text(re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], template), encoding="utf-8")
