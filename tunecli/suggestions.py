"""The "did you mean" of an error message."""

import difflib
from collections.abc import Collection


def suggestion(word: str, known: Collection[str]) -> str:
    """A question that offers the nearest known word, with a space before it, or nothing."""
    folded = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:200], folded, n=1)
    return f" Did you mean {folded[near[0]]!r}?" if near else ""
