"""The "did you mean" of an error message."""

import difflib
from collections.abc import Collection


def suggestion(word: str, known: Collection[str], wording: str = " Did you mean {!r}?") -> str:
    """A question that offers the nearest known word, whatever its case, or nothing."""
    folded = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:200], folded, n=1)
    return wording.format(folded[near[0]]) if near else ""
