"""The shapes that a user gives a model's inputs: `--input-shapes` and `--dim`."""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from typing import TypeAlias

from tunecli.errors import UsageError
from tunecli.ops.task import Shape
from tunecli.suggestions import suggestion

Declared: TypeAlias = tuple[int | str | None, ...] | None
"""An input's axes as the model has them: fixed, named or unknown. None if even the rank is."""

_log = logging.getLogger(__name__)
_ENTRY = re.compile(r"\[([^\[\]]*)\](?=[\s,;]|$)")
_SHAPES_EXAMPLE = 'Write it as in --input-shapes "input_ids:[1,128] attention_mask:[1,128]".'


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


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    dims: dict[str, int] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name:
            raise UsageError(f"Cannot read --dim {text!r}. Write it as in --dim batch_size=1.")
        size = parse_count(value, f"--dim {name}", least=0)
        if dims.setdefault(name, size) != size:
            raise UsageError(f"--dim gives {name!r} both {dims[name]} and {size}. Keep one.")
    return dims


def bind_shapes(
    declared: Mapping[str, Declared], shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, Shape]:
    """Every input's static shape. A shape that is given also binds the symbols in it."""
    shapes = {
        _resolve(name, declared, "--input-shapes", "input"): _checked(shape, f"input {name!r}")
        for name, shape in shapes.items()
    }
    names = {
        size: None for axes in declared.values() for size in axes or () if isinstance(size, str)
    }
    chosen = {
        _resolve(name, names, "--dim", "symbolic dimension"): _checked((size,), f"--dim {name}")[0]
        for name, size in dims.items()
    }
    implied: dict[str, set[int]] = {name: set() for name in names}
    for name, shape in shapes.items():
        for symbol, size in _symbols_bound(name, declared[name], shape, chosen):
            implied[symbol].add(size)
    symbols = {name: min(sizes) for name, sizes in implied.items() if len(sizes) == 1} | chosen
    bound = {
        name: shapes[name] if name in shapes else _substitute(name, declared, symbols)
        for name in declared
    }
    _refuse_empty(declared, bound)
    return bound


def _refuse_empty(declared: Mapping[str, Declared], bound: Mapping[str, Shape]) -> None:
    """A size of zero is a mistake, except in a decoder's cache beside inputs that hold data."""
    has_data = any(all(shape) for shape in bound.values())
    for name, shape in bound.items():
        if 0 in shape and 0 not in (declared[name] or ()) and (shape[0] == 0 or not has_data):
            raise UsageError(
                f"Axis {shape.index(0)} of the input {name!r} would be empty: {list(shape)}. "
                "Give --input-shapes and --dim sizes of at least 1."
            )


def _resolve(name: str, known: Collection[str], flag: str, kind: str) -> str:
    if name in known:
        return name
    alike = [other for other in known if other.lower() == name.lower()]
    if len(alike) == 1:
        return alike[0]
    listed = f"It has {', '.join(map(repr, known))}." if known else "It has none."
    raise UsageError(
        f"{flag} names {name!r}, but the model has no such {kind}."
        f"{suggestion(name, known)} {listed}"
    )


def _checked(shape: Iterable[object], what: str) -> Shape:
    sizes = []
    for axis, size in enumerate(shape):
        if not isinstance(size, Integral) or int(size) < 0:
            raise UsageError(f"Axis {axis} of {what} must be a whole number, not {size!r}.")
        sizes.append(int(size))
    return tuple(sizes)


def _symbols_bound(
    name: str, axes: Declared, shape: Shape, chosen: Mapping[str, int]
) -> list[tuple[str, int]]:
    if axes is None:
        return []
    if len(axes) != len(shape):
        raise UsageError(
            f"--input-shapes gives the input {name!r} {len(shape)} axes, but it has {len(axes)}: "
            f"{_spell(axes)}."
        )
    pairs = list(zip(axes, shape, strict=True))
    if any(isinstance(axis, int) and axis != size for axis, size in pairs):
        _log.warning(
            "The model fixes the input %r at %s; using %s as asked.",
            name,
            _spell(axes),
            list(shape),
        )
    bound = [(axis, size) for axis, size in pairs if isinstance(axis, str)]
    for symbol, size in bound:
        if chosen.get(symbol, size) != size:
            raise UsageError(
                f"--dim sets {symbol} to {chosen[symbol]}, but --input-shapes sets it to {size} "
                f"in the input {name!r}. Make them agree."
            )
    return bound


def _substitute(name: str, declared: Mapping[str, Declared], symbols: Mapping[str, int]) -> Shape:
    axes = declared[name]
    if axes is None:
        raise UsageError(
            f'The input {name!r} has no shape. Give it with --input-shapes "{name}:[...]".'
        )
    sizes = [symbols.get(axis) if isinstance(axis, str) else axis for axis in axes]
    if None not in sizes:
        return tuple(size for size in sizes if size is not None)
    position = sizes.index(None)
    example = ",".join("N" if size is None else str(size) for size in sizes)
    remedy = f'--input-shapes "{name}:[{example}]"'
    if axes[position] is not None:
        unbound = {
            axis: None
            for other in declared.values()
            for axis in other or ()
            if isinstance(axis, str) and axis not in symbols
        }
        remedy = f"{' '.join(f'--dim {symbol}=N' for symbol in unbound)} or {remedy}"
    raise UsageError(
        f"Axis {position} of the input {name!r} {_spell(axes)} has no fixed size, and kernels are "
        f"tuned for one shape. Bind it with {remedy}."
    )


def _spell(axes: tuple[int | str | None, ...]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in axes)}]"
