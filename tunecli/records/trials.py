"""Every trial of a run, in a small part of the memory that the objects would take."""

import zlib
from collections.abc import Iterator, Sequence
from typing import overload

import msgspec

from tunecli.records.types import Trial

_BLOCK = 256


class TrialList(Sequence[Trial]):
    """A sequence kept as compressed blocks. Trials repeat their keys, tasks and tracebacks."""

    def __init__(self, kind: type[Trial] = Trial) -> None:
        self._kind = kind
        self._blocks: list[bytes] = []
        self._recent: list[Trial] = []
        self._opened: tuple[int, list[Trial]] = (-1, [])

    def append(self, trial: Trial) -> None:
        self._recent.append(trial)
        if len(self._recent) == _BLOCK:
            self._blocks.append(zlib.compress(msgspec.json.encode(self._recent), level=1))
            self._recent = []

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK + len(self._recent)

    def __iter__(self) -> Iterator[Trial]:
        for index in range(len(self._blocks) + 1):
            yield from self._block(index)

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | list[Trial]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        block, offset = divmod(range(len(self))[index], _BLOCK)
        return self._block(block)[offset]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sequence)
            and len(self) == len(other)
            and all(mine == theirs for mine, theirs in zip(self, other, strict=True))
        )

    def __repr__(self) -> str:
        return f"<{len(self)} trials>"

    def _block(self, index: int) -> list[Trial]:
        if index == len(self._blocks):
            return self._recent
        opened = self._opened
        if opened[0] != index:
            text = zlib.decompress(self._blocks[index])
            trials = msgspec.json.decode(text, type=list[self._kind])  # type: ignore[name-defined]
            self._opened = opened = (index, trials)
        return opened[1]
