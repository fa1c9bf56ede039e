"""What a user writes for `--input-shapes` and `--dim`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from tunecli.errors import UsageError
from tunecli.ops.task import Shape
from tunecli.sizes import MOST_SIZE

Dims: TypeAlias = Mapping[str, int | str]
"""Each named axis's size, or its range as text: `1..512`, `1,8,32`, or `any:4,9,31`.

The last is what samples give: the axis has no limits, and these are its least, middle and
largest sizes among them.
"""

_ENTRY = re.compile(r"\[([^\[\]]*)\](?=[\s,;]|$)")
_SHAPES_EXAMPLE = 'Write it as in --input-shapes "input_ids:[1,128] attention_mask:[1,128]".'
_UNLIMITED = "any:"


@dataclass(frozen=True)
class SizeRange:
    least: int = 0
    most: int = MOST_SIZE
    sizes: tuple[int, ...] = ()
    """Those to tune at, in order, if any were named. A common one may be repeated."""

    @property
    def is_limited(self) -> bool:
        return (self.least, self.most) != (0, MOST_SIZE)

    def __str__(self) -> str:
        listed = ",".join(map(str, self.sizes))
        if not listed:
            return f"{self.least}..{self.most}"
        return listed if self.is_limited else _UNLIMITED + listed


def parse_count(text: str, what: str, least: int = 1) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", text.strip()) or int(text.strip()) < least:
        raise UsageError(
            f"{what} must be a whole number of at least {least}, not {text.strip()!r}."
        )
    return int(text.strip())


def parse_input_shapes(text: str) -> dict[str, Shape]:
    """Shapes in tvmc's spelling. Whatever cannot be read is an error, and is never dropped."""
    shapes: dict[str, Shape] = {}
    position = 0
    for entry in _ENTRY.finditer(text):
        head = text[position : entry.start()].strip().lstrip(",;").strip()
        name = head.removesuffix(":").strip()
        if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
            name = name[1:-1]
        if not name or not head.endswith(":") or name.count("[") != name.count("]"):
            unread = text[position : entry.end()].strip()
            raise UsageError(f"Cannot read {unread!r} in --input-shapes. {_SHAPES_EXAMPLE}")
        if name in shapes:
            raise UsageError(f"--input-shapes gives the input {name!r} twice. Keep one.")
        sizes = entry[1].strip().removesuffix(",").split(",") if entry[1].strip() else []
        shapes[name] = tuple(
            parse_count(size, f"In --input-shapes, axis {axis} of the input {name!r}", least=0)
            for axis, size in enumerate(sizes)
        )
        position = entry.end()
    if (unread := text[position:].strip()).strip(",;") or not shapes:
        raise UsageError(f"Cannot read {unread!r} in --input-shapes. {_SHAPES_EXAMPLE}")
    return shapes


def parse_dims(texts: Iterable[str]) -> dict[str, int | str]:
    dims: dict[str, int | str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name:
            raise UsageError(
                f"Cannot read --dim {text!r}. Write it as in --dim batch_size=1, "
                "--dim batch_size=1,8,32 or --dim sequence_length=1..512."
            )
        sizes = size_range(value, f"--dim {name}")
        size = sizes.least if sizes.least == sizes.most else str(sizes)
        if dims.setdefault(name, size) != size:
            raise UsageError(f"--dim gives {name!r} both {dims[name]} and {size}. Keep one.")
    return dims


def size_range(value: int | str, what: str = "--dim") -> SizeRange:
    """What one of `Dims`' values says. A fixed size is a range of one."""
    if not isinstance(value, str | Integral):
        raise UsageError(f"{what} must be a whole number or a range such as 1..512, not {value!r}.")
    text = str(value).strip()
    least, dots, most = text.partition("..")
    parts = [least, most] if dots else text.removeprefix(_UNLIMITED).split(",")
    sizes = [parse_count(part, what, least=0) for part in parts]
    if len(sizes) > 1 and max(sizes) > MOST_SIZE:
        raise UsageError(f"{what} reaches {max(sizes):,}, and an open axis ends at {MOST_SIZE:,}.")
    if dots and sizes[0] > sizes[1]:
        raise UsageError(f"{what} runs backwards. Write it as {sizes[1]}..{sizes[0]}.")
    if text.startswith(_UNLIMITED):
        return SizeRange(sizes=tuple(sorted(sizes)))
    return SizeRange(min(sizes), max(sizes), () if dots else tuple(sorted(sizes)))
