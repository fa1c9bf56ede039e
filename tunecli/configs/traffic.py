"""The calls that a model with open sizes is tuned for, in bands of similar size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from tunecli.graph.loading.inputs.flags import SizeRange, size_range
from tunecli.graph.program import Program
from tunecli.sizes import Size, Symbol, substitute, symbols_in, typical

Sizes: TypeAlias = Mapping[str, int]

CALLS_A_BAND = 2
_QUANTILES = 48
_MOST_BANDS = 4
"""Unless more sizes are listed."""
_NARROWEST_BAND = 3.0
_MULTIPLES = (1, 8, 32, 64)
"""A model that halves its maps and joins them again takes only round sizes."""
_MOST_WORK = 2e11
"""In FLOPs, about a second's worth. A range may reach far beyond any call that could be timed."""
_FLOPS_A_BYTE = 20


@dataclass(frozen=True)
class Band:
    """Calls that share one kernel for each task."""

    sizes: Sizes
    """The middle call's, at which trials are timed."""
    calls: tuple[Sizes, ...]
    """Where the whole model is timed. They lie around the middle, so a lucky fit there is lost."""
    share: float


FIXED = (Band({}, ({},), 1.0),)


def traffic_bands(program: Program, dims: Mapping[str, int | str]) -> tuple[Band, ...]:
    """In rising order. All axes grow together, which spans the sizes that any kernel meets."""
    symbols = symbols_in([program.buffers[name].shape for name in program.inputs])
    ranges = {one: size_range(dims[one.name]) for one in symbols if one.name in dims}
    if not ranges:
        return FIXED
    count = max(_QUANTILES, *(len(one.sizes) for one in ranges.values()))
    work = sum(step.task.flops + _FLOPS_A_BYTE * step.task.nbytes for step in program.kernels())
    calls: list[Sizes] = []
    for at in range(count):
        call = _valid_call(program, ranges, (at + 0.5) / count)
        named = all(one.sizes for one in ranges.values())
        if call and (named or not calls or _value(work, call) <= _MOST_WORK):
            calls.append(call)
    if not calls:
        return FIXED
    listed = [symbol.name for symbol, one in ranges.items() if one.sizes and one.is_limited]
    parts = [list(part) for _, part in groupby(calls, lambda call: [call[one] for one in listed])]
    return tuple(
        Band(band[len(band) // 2], _spread_out(band), len(band) / len(calls))
        for part in parts
        for band in _split(part, _MOST_BANDS // len(parts))
    )


def _valid_call(program: Program, ranges: Mapping[Symbol, SizeRange], place: float) -> Sizes | None:
    for multiple in _MULTIPLES:
        call = {one.name: _quantile(one, ranges[one], place, multiple) for one in ranges}
        gaps = ((one.relation, _value(one.left - one.right, call)) for one in program.conditions)
        if all(gap == 0 or (relation == "<=" and gap < 0) for relation, gap in gaps):
            return call
    return None


def _quantile(symbol: Symbol, named: SizeRange, place: float, multiple: int) -> int:
    """In a plain range, each doubling of the size is taken to have as many calls."""
    if named.sizes:
        size = named.sizes[int(place * len(named.sizes))]
    else:
        least = max(symbol.least, 1)
        size = multiple * max(1, round(least * (symbol.most / least) ** place / multiple))
    return min(max(size, symbol.least), symbol.most)


def _split(calls: Sequence[Sizes], most: int) -> list[list[Sizes]]:
    """Into bands that are equally wide by ratio."""
    first, width = _log_volume(calls[0]), _log_volume(calls[-1]) - _log_volume(calls[0])
    count = min(most, math.ceil(width / math.log(_NARROWEST_BAND)))
    if count < 2:
        return [list(calls)]

    def place(call: Sizes) -> int:
        return min(int((_log_volume(call) - first) / width * count), count - 1)

    return [list(band) for _, band in groupby(calls, place)]


def _spread_out(band: Sequence[Sizes]) -> tuple[Sizes, ...]:
    chosen = [band[int((at + 0.5) / CALLS_A_BAND * len(band))] for at in range(CALLS_A_BAND)]
    return tuple(call for at, call in enumerate(chosen) if call not in chosen[:at])


def _log_volume(call: Sizes) -> float:
    return sum(math.log(max(size, 1)) for size in call.values())


def _value(size: Size, call: Sizes) -> int:
    return typical(substitute(size, call))
