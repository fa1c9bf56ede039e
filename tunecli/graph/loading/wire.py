"""Finding an ONNX file's weights in its bytes, since protobuf would copy each of them twice."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

_WEIGHTS_PATH = (7, 5, 9)
"""The numbers of `ModelProto.graph`, `GraphProto.initializer` and `TensorProto.raw_data`."""
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_WEIGHT_BYTES = 1 << 12


@dataclass(frozen=True)
class Span:
    start: int
    size: int


def split_weights(file: BinaryIO) -> tuple[bytes, dict[int, Span]]:
    """The model without its large initializers' data, and where that is, by their positions.

    Raises ValueError if the file is no whole protobuf message.
    """
    spans: dict[int, Span] = {}
    initializers = 0

    def stripped(end: int, depth: int) -> bytes:
        nonlocal initializers
        pieces, kept_from = [], file.tell()
        for number, begin, payload in _delimited_fields(file, end):
            if number != _WEIGHTS_PATH[depth]:
                continue
            initializers += depth == 1
            if depth and payload.size < _LEAST_WEIGHT_BYTES:
                continue
            file.seek(kept_from)
            pieces.append(file.read(begin - kept_from))
            kept_from = payload.start + payload.size
            if depth == 2:
                spans[initializers - 1] = payload
            else:
                file.seek(payload.start)
                inner = stripped(kept_from, depth + 1)
                pieces += [_encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner]
        file.seek(kept_from)
        return b"".join([*pieces, file.read(end - kept_from)])

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return stripped(size, 0), spans


def _delimited_fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, Span]]:
    """Each one's number, where it begins, and its payload. The caller may move in the file."""
    while (begin := file.tell()) < end:
        number, kind = divmod(_varint(file), 8)
        if kind == _VARINT:
            _varint(file)
            continue
        if kind != _DELIMITED and kind not in _FIXED_BYTES:
            raise ValueError("a field has an unknown type")
        size = _FIXED_BYTES.get(kind) or _varint(file)
        if (after := file.tell() + size) > end:
            raise ValueError("a field is cut short")
        if kind == _DELIMITED:
            yield number, begin, Span(after - size, size)
        file.seek(after)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is cut short")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
