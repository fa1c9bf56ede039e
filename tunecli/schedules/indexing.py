"""Sizes in whole blocks, and offsets from coordinates, for any back end."""

from collections.abc import Sequence

from tunecli.ir.values import Index


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


def dot(coordinates: Sequence[Index], strides: Sequence[int]) -> Index:
    offset: Index = 0
    for coordinate, stride in zip(coordinates, strides, strict=True):
        offset = offset + coordinate * stride
    return offset
