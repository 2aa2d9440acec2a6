"""`opdiff.show`: a table of findings in the console's words, or as HTML in a notebook."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

import pyarrow as pa

from opdiff.errors import Refusal
from opdiff.report.paths import shortener
from opdiff.report.schema import Row
from opdiff.report.tables import NOTES_KEY, WORDS_KEY, words_key
from opdiff.report.triage import count
from opdiff.terminal import aligned, plain

_PLAIN_COLUMNS = ("source", "op_name", "dtype", "verdict", "summary", "remedy")
_LEFT = 'style="text-align: left; vertical-align: top"'


def show(findings: pa.Table) -> None:
    """Print the table that `explain` returns, or some of its rows. A notebook renders it as HTML."""
    if not (isinstance(findings, pa.Table) and "summary" in findings.column_names):
        raise Refusal("show takes the table that opdiff.explain returns, with its column summary.")
    words = _Words.of(findings)
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        ipython.display.display({"text/plain": words.text(), "text/html": words.html()}, raw=True)
    else:
        print(words.text())


@dataclass(frozen=True)
class _Words:
    heading: str
    lines: list[list[str]]
    details: list[list[str]]
    """What stands below each line."""
    notes: list[str]

    @classmethod
    def of(cls, findings: pa.Table) -> "_Words":
        rows, metadata = findings.to_pylist(), findings.schema.metadata or {}
        stored = {key: parts for key, *parts in json.loads(metadata.get(WORDS_KEY, "[]"))}
        worded: list[Sequence[list[str]]] = [
            stored.get(words_key(row)) or (_plain_line(row), []) for row in rows
        ]
        unchecked = sum(row.get("verdict") == "unchecked" for row in rows)
        heading = count(len(rows) - unchecked, "finding") + (f", {unchecked} unchecked" if unchecked else "")
        # A filter that leaves nothing must not read as an all-clear.
        if left_out := len(stored.keys() - set(map(words_key, rows))) if len(rows) < len(stored) else 0:
            heading += f", and {left_out} more that this table leaves out"
        # The notes are those of one run, so they do not speak for rows that were joined to it.
        is_one_run = all(words_key(row) in stored for row in rows)
        notes = metadata.get(NOTES_KEY, b"").decode().splitlines() if is_one_run else []
        shorten = shortener(row.get(column) for row in rows for column in ("source", "baseline_source"))

        def shown(texts: list[str]) -> list[str]:
            return [plain(shorten(text)) for text in texts]

        return cls(
            heading, [shown(one) for one, _ in worded], [shown(one) for _, one in worded], shown(notes)
        )

    def text(self) -> str:
        return "\n".join([self.heading, *self._text_lines(), *self.notes])

    def _text_lines(self) -> Iterator[str]:
        for line, details in zip(aligned(self.lines), self.details, strict=True):
            yield from (line, *(f"    {one}" for one in details))

    def html(self) -> str:
        # These classes keep a notebook from reading a user's dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.heading)}</b></p>'
            f"<table>{''.join(map(_html_row, self.lines, self.details))}</table>"
            f"{''.join(f'<p>{escape(note)}</p>' for note in self.notes)}</div>"
        )


def _plain_line(row: Row) -> list[str]:
    """For a row that has lost the table's metadata."""
    return [str(row[column] or "") for column in _PLAIN_COLUMNS if column in row]


def _html_row(line: list[str], details: list[str]) -> str:
    place, *middle, said = map(escape, line if line[1:] else ["", *line])
    cells = [f"<code>{place}</code>", " · ".join(middle), "<br/>".join([said, *map(escape, details)])]
    return f"<tr>{''.join(f'<td {_LEFT}>{cell}</td>' for cell in cells)}</tr>"
