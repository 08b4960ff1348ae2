"""Plain tables, for how results display in a notebook. Every cell stays text."""

import html
from collections.abc import Iterable, Sequence

from smhook._messages import printable


def table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = "".join(_row("td", row) for row in rows)
    cells = f"<table>{_row('th', headings)}{body}</table>" if body else ""
    # The class keeps Jupyter from reading dollar signs in names as mathematics.
    return f'<div class="tex2jax_ignore"><p><b>{_text(caption)}</b></p>{cells}</div>'


def text_table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join([*lines, caption])


def _row(tag: str, cells: Sequence[object]) -> str:
    inner = "".join(
        f'<{tag} style="text-align:left;white-space:pre-wrap">{_text(cell)}</{tag}>'
        for cell in cells
    )
    return f"<tr>{inner}</tr>"


def _text(value: object) -> str:
    return "" if value is None else html.escape(printable(value))
