"""The shapes of a model's inputs, from what it declares and what the user gives."""

import logging
import shlex
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral
from types import MappingProxyType

from tunecli.errors import UsageError
from tunecli.graph.loading.inputs.axes import (
    Declared,
    evaluate_name,
    is_one_step,
    named_axes,
    spell,
)
from tunecli.graph.loading.inputs.flags import Dims, SizeRange, size_range
from tunecli.ops.task import Shape
from tunecli.sizes import Symbol
from tunecli.sizes import typical as typical_size
from tunecli.suggestions import suggestion

_log = logging.getLogger(__name__)

# What defaults are chosen for when nothing tells: one item, of a sentence or of an image.
_TYPICAL_LENGTH, _TYPICAL_SIDE = 128, 224


def bind_shapes(
    declared: Mapping[str, Declared],
    shapes: Mapping[str, Shape],
    dims: Dims,
    open_axes: bool = False,
    typical: Mapping[str, int] = MappingProxyType({}),
    renamed: Mapping[str, str] = MappingProxyType({}),
) -> dict[str, Shape]:
    """Every input's shape. A shape that is given also binds the names in it.

    An axis that has neither a size nor a range is an error, unless `open_axes` leaves it open.
    One that is `renamed` for a branch may by default be anything up to the axis of its old name.
    """
    shapes = {
        _resolve(name, declared, "--input-shapes", "input"): _checked(shape, f"input {name!r}")
        for name, shape in shapes.items()
    }
    ranges = chosen_ranges(declared, dims)
    implied: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        for symbol, size in _names_bound(name, declared[name], shape, ranges):
            implied.setdefault(symbol, set()).add(size)
    sizes = {name: min(found) for name, found in implied.items() if len(found) == 1}
    rest = {name: _named(name, axes) for name, axes in declared.items() if name not in shapes}
    places = {
        axis: (at, len(axes))
        for axes in reversed(rest.values())
        for at, axis in enumerate(axes)
        if isinstance(axis, str) and axis not in sizes
    }

    def declare(name: str, usual: int) -> None:
        given = ranges.get(name, SizeRange())
        usual = typical.get(name, given.sizes[len(given.sizes) // 2] if given.sizes else usual)
        usual = min(max(usual, given.least), given.most)
        sizes[name] = Symbol(name, given.least, given.most, usual).size

    probe = dict.fromkeys([*places, *sizes], 1)
    derived = {name for name in places.keys() - ranges if evaluate_name(name, probe) is not None}
    for name, (at, rank) in places.items():
        if name not in derived:
            declare(name, 1 if at == 0 else _TYPICAL_SIDE if rank > 3 else _TYPICAL_LENGTH)
    for name in renamed.keys() & places.keys() - ranges.keys():
        old = sizes.get(renamed[name], evaluate_name(renamed[name], sizes))
        if old is not None:
            if isinstance(old, int):
                ranges[name] = SizeRange(0, old)
            declare(name, typical_size(old))
    if not open_axes:
        _refuse_open(declared, rest, sizes, places.keys() - ranges.keys() - derived)
    for name in derived:
        size = evaluate_name(name, sizes) or 0
        if is_one_step(name):
            declare(name, typical_size(size))
        else:
            sizes[name] = size
    bound = shapes | {
        name: tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)
        for name, axes in rest.items()
    }
    _refuse_empty(declared, bound)
    return {name: bound[name] for name in declared}


def chosen_ranges(declared: Mapping[str, Declared], dims: Dims) -> dict[str, SizeRange]:
    """What `--dim` says of each axis. A placeholder, such as `?`, names all that have it."""
    meanings: dict[str, list[str]] = {}
    for name, axes in declared.items():
        for label, own in zip(axes or (), named_axes(name, axes) or (), strict=True):
            if isinstance(own, str):
                for key in dict.fromkeys((label or own, own)):
                    meanings.setdefault(str(key), []).append(own)
    given = {
        _resolve(name, meanings, "--dim", "symbolic dimension"): size_range(value, f"--dim {name}")
        for name, value in dims.items()
    }
    shared = {own: sizes for name, sizes in given.items() for own in meanings[name]}
    return shared | {name: sizes for name, sizes in given.items() if name in meanings[name]}


def _named(name: str, axes: Declared) -> tuple[int | str, ...]:
    named = named_axes(name, axes)
    if named is None:
        raise UsageError(
            f"The input {name!r} has no shape. Give it with --input-shapes {_quoted(name, '...')}."
        )
    return named


def _quoted(name: str, sizes: str) -> str:
    text = f"{name}:[{sizes}]"
    return shlex.quote(text) if set(name) & set('"$`\\!') else f'"{text}"'


def _refuse_open(
    declared: Mapping[str, Declared],
    inputs: Mapping[str, tuple[int | str, ...]],
    sizes: Mapping[str, int],
    unbound: Collection[str],
) -> None:
    ordered = dict.fromkeys(axis for axes in inputs.values() for axis in axes if axis in unbound)
    for name, axes in inputs.items():
        for at, axis in enumerate(axes):
            if axis in unbound:
                known = (sizes.get(one) if isinstance(one, str) else one for one in axes)
                example = ",".join(str(size) if isinstance(size, int) else "N" for size in known)
                flags = " ".join(f"--dim {shlex.quote(f'{one}=N')}" for one in ordered)
                raise UsageError(
                    f"Axis {at} of the input {name!r} {spell(declared[name] or ())} has no size, "
                    f"and tuning needs one. Bind it with {flags} or --input-shapes "
                    f"{_quoted(name, example)}. --dim also takes a range, such as 1..512."
                )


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


def _names_bound(
    name: str, axes: Declared, shape: Shape, chosen: Mapping[str, SizeRange]
) -> list[tuple[str, int]]:
    if axes is None:
        return []
    if len(axes) != len(shape):
        raise UsageError(
            f"--input-shapes gives the input {name!r} {len(shape)} axes, but it has {len(axes)}: "
            f"{spell(axes)}."
        )
    pairs = list(zip(_named(name, axes), shape, strict=True))
    if any(isinstance(axis, int) and axis != size for axis, size in pairs):
        _log.warning(
            "The model fixes the input %r at %s; using %s as asked.", name, spell(axes), list(shape)
        )
    bound = [(axis, size) for axis, size in pairs if isinstance(axis, str)]
    for symbol, size in bound:
        if (given := chosen.get(symbol)) and (given.least, given.most) != (size, size):
            raise UsageError(
                f"--dim sets {symbol} to {given}, but --input-shapes sets it to {size} "
                f"in the input {name!r}. Make them agree."
            )
    return bound
