"""Paragraphs and tables, shown as plain text, in a terminal or as HTML.

Every string in them is text: a layer's name is never read as markup or as a terminal escape.
"""

import html
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import rich.box
import rich.cells
import rich.console
import rich.measure
import rich.table
import rich.text

# ASCII, so that a report prints whatever the encoding of the stream.
_RULE_UNDER_HEAD = rich.box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)
_COLUMNS = 100  # the width of a report as plain text


@dataclass(frozen=True)
class Paragraph:
    text: str
    bold: bool = False


@dataclass(frozen=True)
class Column:
    heading: str
    numeric: bool = False


@dataclass(frozen=True)
class Table:
    """A table of text. A report leaves out empty columns, and any table that has no rows."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]


Block = Paragraph | Table


class Report(str):
    """Text that also knows how to draw itself with rich and in a notebook."""

    _blocks: tuple[Block, ...]

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "Report":
        cleaned = tuple(_cleaned(b) for b in blocks if isinstance(b, Paragraph) or b.rows)
        text = io.StringIO()
        console = rich.console.Console(
            file=text,
            width=_COLUMNS,
            height=_COLUMNS,  # without both, a dumb terminal gets 80 columns
            color_system=None,
            force_jupyter=False,
            legacy_windows=False,
        )
        console.print(_renderable(cleaned))
        report = cls("\n".join(line.rstrip() for line in text.getvalue().splitlines()))
        report._blocks = cleaned
        return report

    def __repr__(self) -> str:
        return str(self)

    def __rich__(self) -> rich.console.Group:
        return _renderable(self._blocks)

    def _repr_html_(self) -> str:
        body = "\n".join(map(_html, self._blocks))
        # The classes keep MathJax from reading a name with two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def printable(text: str) -> str:
    """Return the text on one line, with control characters escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _cleaned(block: Block) -> Block:
    if isinstance(block, Paragraph):
        return Paragraph(printable(block.text), block.bold)
    used = [i for i in range(len(block.columns)) if any(row[i] for row in block.rows)]
    rows = [[printable(row[i]) for i in used] for row in block.rows]
    return Table(printable(block.title), [block.columns[i] for i in used], rows)


@dataclass(frozen=True)
class _Wrapped:
    """Text that wraps after a space or a "/", but never between a number and its unit of bytes."""

    text: str
    style: str = ""

    def __rich_measure__(
        self, console: rich.console.Console, options: rich.console.ConsoleOptions
    ) -> rich.measure.Measurement:
        return rich.measure.Measurement.get(console, options, rich.text.Text(self.text))

    def __rich_console__(
        self, console: rich.console.Console, options: rich.console.ConsoleOptions
    ) -> Iterator[rich.text.Text]:
        lines = [""]
        for part in _parts(self.text, options.max_width):
            if lines[-1] and rich.cells.cell_len(lines[-1] + part.rstrip()) > options.max_width:
                lines.append("")
            lines[-1] += part
        yield rich.text.Text("\n".join(map(str.rstrip, lines)), self.style, overflow="fold")


def _parts(text: str, width: int) -> Iterator[str]:
    for part in re.split(r"(?<=[/ ])(?!(?:[KMGT]i)?B\b)", text):
        fits = rich.cells.cell_len(part.rstrip()) <= width
        yield from [part] if fits else re.split(r"(?<=[_:.,])", part)


def _renderable(blocks: Sequence[Block]) -> rich.console.Group:
    parts: list[rich.console.RenderableType] = []
    for block in blocks:
        if parts:
            parts.append(rich.text.Text())
        if isinstance(block, Paragraph):
            parts.append(_Wrapped(block.text, "bold" if block.bold else ""))
            continue
        if block.title:
            parts.append(_Wrapped(block.title, "bold"))
        table = rich.table.Table(box=_RULE_UNDER_HEAD, show_edge=False, header_style="dim")
        for column in block.columns:
            table.add_column(
                rich.text.Text(column.heading),
                justify="right" if column.numeric else "left",
                overflow="fold",  # a narrow terminal must not cut off a figure
            )
        for row in block.rows:
            table.add_row(*map(_Wrapped, row))
        parts.append(table)
    return rich.console.Group(*parts)


def _html(block: Block) -> str:
    if isinstance(block, Paragraph):
        text = html.escape(block.text)
        return f"<p><strong>{text}</strong></p>" if block.bold else f"<p>{text}</p>"

    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("right" if column.numeric else "left" for column in block.columns)
        inside = "".join(
            f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{inside}</tr>"

    title = _html(Paragraph(block.title, bold=True)) if block.title else ""
    head = row("th", [column.heading for column in block.columns])
    body = "\n".join(row("td", cells) for cells in block.rows)
    return f'{title}<table style="margin-left:0"><thead>{head}</thead><tbody>{body}</tbody></table>'
