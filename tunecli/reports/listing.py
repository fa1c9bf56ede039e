"""A terminal table that loses no figure and cuts no name, however narrow the terminal is."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Column, Table
from rich.text import Text

from tunecli.reports.text import printable, printable_lines
from tunecli.reports.units import ABSENT

_GAP = "  "
_UNBOUNDED = 1 << 30


@dataclass(frozen=True)
class Row:
    name: str
    cells: Sequence[str]
    style: str = ""
    details: Sequence[str] = ()
    """Lines under the row."""


@dataclass(frozen=True)
class Listing:
    """Names and their figures: side by side where they fit, or else each under its name."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Row]

    def filled(self, without: Container[str] = ()) -> "Listing":
        """Without these columns, and those in which no row has a figure."""
        kept = [
            index
            for index, header in enumerate(self.headers)
            if header not in without and any(row.cells[index] != ABSENT for row in self.rows)
        ]
        rows = [
            Row(row.name, [row.cells[index] for index in kept], row.style, row.details)
            for row in self.rows
        ]
        return Listing(self.title, [self.headers[index] for index in kept], rows)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [Row(self.title, self.headers, "bold"), *self.rows]
        lines = _aligned(console, [(row.name, *row.cells) for row in rows])
        named = options.no_wrap or max(map(cell_len, lines)) <= options.max_width
        if not named:
            # Rich gives the empty column of names one cell.
            lines = [one[1:] for one in _aligned(console, [("", *row.cells) for row in rows])]
        fits = named or max(map(cell_len, lines)) <= options.max_width
        for row, figures in zip(rows, lines, strict=True):
            if fits:
                if not named:
                    yield line(row.name, row.style)
                yield Text(figures, row.style)
            elif row is not rows[0]:
                yield line(row.name, row.style or "bold")
                for part in self._labelled(row.cells, options.max_width - len(_GAP)):
                    yield indented(Text(part, row.style))
            for detail in filter(None, row.details):
                yield indented(line(detail, "dim"))

    def _labelled(self, texts: Sequence[str], width: int) -> list[str]:
        """Lines that break between figures, never between a number and its unit."""
        lines: list[str] = []
        for header, text in zip(self.headers, texts, strict=True):
            if text in (ABSENT, ""):
                continue
            figure = f"{printable(header)} {printable(text)}"
            if lines and cell_len(lines[-1] + _GAP + figure) <= width:
                lines[-1] += _GAP + figure
            else:
                lines.append(figure)
        return lines


def _aligned(console: Console, rows: Sequence[Sequence[str]]) -> list[str]:
    """One line a row. Given the terminal's width, Rich would cut names and drop figures."""
    figures = (Column(justify="right") for _ in rows[0][1:])
    table = Table.grid(Column(), *figures, padding=(0, 0, 0, len(_GAP)))
    for row in rows:
        table.add_row(*map(line, row))
    lines = console.render_lines(table, console.options.update(width=_UNBOUNDED), pad=False)
    return ["".join(segment.text for segment in one).rstrip() for one in lines]


@dataclass(frozen=True)
class _Hanging:
    """Text wrapped to the right of a label. Rich's own padding would fill lines with spaces."""

    label: Text
    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        label = self.label
        if options.no_wrap:
            parts = self.text.split()
        else:
            if label.plain.strip() and label.cell_len > options.max_width // 2:
                yield Text(label.plain.rstrip(), label.style)
                label = Text(_GAP)
            parts = self.text.wrap(console, max(1, options.max_width - label.cell_len))
        for part in parts:
            part.rstrip()
            yield Text.assemble(label, part)
            label = Text(" " * label.cell_len)


def indented(text: Text, indent: int = 2) -> RenderableType:
    return _Hanging(Text(" " * indent), text)


def labelled(facts: Iterable[tuple[str, str]], indent: int = 0) -> RenderableType:
    """Values lined up beside their labels. Empty ones are left out."""
    shown = [(printable(label), printable_lines(value)) for label, value in facts if value]
    width = max((len(label) for label, _ in shown), default=0)
    return Group(
        *(
            _Hanging(Text(" " * indent + label.ljust(width) + _GAP, "bold"), Text(value))
            for label, value in shown
        )
    )


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
