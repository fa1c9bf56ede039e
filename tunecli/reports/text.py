"""Users' text, made safe for each place where it is shown."""

import re

# Control codes drive terminals, direction marks reorder what is shown, and a lone surrogate (an
# undecodable byte of a file name) cannot be encoded.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_FORMULA_STARTS = ("=", "+", "-", "@")
_LONGEST_FILE_STEM = 120


def printable(text: object) -> str:
    """One line of text, with every character that could act on a terminal spelt as an escape."""
    spelt = str(text)
    if spelt.isprintable():  # Nearly always, and far quicker than the pattern.
        return spelt
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], spelt)


def printable_lines(text: object) -> str:
    """As `printable`, for text whose line breaks matter, such as a traceback."""
    lines = str(text).replace("\r\n", "\n").split("\n")
    return "\n".join(printable(line.expandtabs(4)) for line in lines)


def spreadsheet_cell(text: str) -> str:
    """Text that no spreadsheet takes for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def file_stem(text: str) -> str:
    """A file name that stays in its folder. Different texts may give the same one."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text)[:_LONGEST_FILE_STEM].strip("_") or "unnamed"
