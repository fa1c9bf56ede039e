"""HTML in which text is escaped unless it was made here."""

from collections.abc import Iterable
from typing import TypeAlias

from markupsafe import Markup, escape

from tunecli.reports.text import printable, printable_lines

_VOID = frozenset({"meta", "br", "wbr"})

Content: TypeAlias = str | Iterable["Content"] | None


def tag(element: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """An element. `class_` and `aria_label` give `class` and `aria-label`."""
    spelt = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    if element in _VOID:
        return Markup(f"<{element}{spelt}>")
    return Markup(f"<{element}{spelt}>{joined(children)}</{element}>")


def joined(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return escape(printable_lines(content))
    return Markup("".join(map(joined, content or ())))


def _attribute(value: str | float) -> str:
    return escape(printable(value)) if isinstance(value, str) else f"{round(value, 1):g}"


def table(headers: Iterable[str], rows: Iterable[Markup], class_: str | None = None) -> Markup:
    head = tag("thead", tag("tr", (tag("th", header, scope="col") for header in headers)))
    return tag("div", tag("table", head, tag("tbody", rows), class_=class_), class_="scroll")


def row(*cells: Content, class_: str | None = None) -> Markup:
    return tag("tr", (tag("td", cell) for cell in cells), class_=class_)


def definitions(facts: Iterable[tuple[str, str]]) -> Markup:
    """Labelled values. Empty ones are left out."""
    return tag("dl", ((tag("dt", label), tag("dd", value)) for label, value in facts if value))


def section(heading: str, explanation: str, *children: Content) -> Markup:
    note = tag("p", explanation, class_="note") if explanation else None
    return tag("section", tag("h2", heading), note, children)
