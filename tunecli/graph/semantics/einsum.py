"""Reading an Einsum's equation."""

from collections.abc import Sequence


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[list[str]]:
    """A label for every axis of the operands and the result, with any ellipsis spelt out."""
    operands, arrow, result = "".join(equation.split()).partition("->")
    if not arrow:
        once = (letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    labelled = []
    for term, rank in zip((*operands.split(","), result), ranks, strict=True):
        before, _, after = term.partition("...")
        unnamed = range(rank - len(before) - len(after), 0, -1)
        labelled.append([*before, *(f".{number}" for number in unnamed), *after])
    return labelled
