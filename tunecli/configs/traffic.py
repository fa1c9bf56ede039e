"""The calls that a model with open sizes is tuned for, in bands of similar size."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, groupby, pairwise
from typing import TypeAlias

from tunecli.graph.loading.inputs.flags import SizeRange, size_range
from tunecli.graph.program import Program
from tunecli.records.types import Calls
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


@dataclass(frozen=True)
class _Call:
    sizes: Sizes
    weight: Fraction
    magnitude: float
    """A logarithm, by which calls are near to each other or far apart."""


def traffic_bands(
    program: Program, dims: Mapping[str, int | str], traffic: Sequence[Calls] = ()
) -> tuple[Band, ...]:
    """By their smallest calls. The axes in `traffic` have sizes that occurred together.

    Any others are taken to grow with them, which spans the sizes that any kernel meets.
    """
    symbols = symbols_in([program.buffers[name].shape for name in program.inputs])
    ranges = {one: size_range(dims[one.name]) for one in symbols if one.name in dims}
    calls = _calls(program, ranges, traffic) if ranges else []
    if not calls:
        return FIXED
    listed = [symbol.name for symbol, named in ranges.items() if named.sizes and named.is_limited]
    by_kind: dict[object, list[_Call]] = defaultdict(list)
    for call in calls:
        # A merged decoder's first call has an empty cache, and takes a far slower branch.
        empty = tuple(name for name, size in call.sizes.items() if traffic and size == 0)
        by_kind[empty, *(call.sizes[name] for name in listed)].append(call)
    parts, total = list(by_kind.values()), _weight(calls)
    return tuple(
        Band(_at(band, Fraction(1, 2)), _spread_out(band), float(_weight(band) / total))
        for part in parts
        for band in _split(part, _MOST_BANDS // len(parts))
    )


def _calls(
    program: Program, ranges: Mapping[Symbol, SizeRange], traffic: Sequence[Calls]
) -> list[_Call]:
    """Slices of all the calls, from the smallest to the largest."""
    flops = sum(step.task.flops for step in program.kernels())
    work = flops + _FLOPS_A_BYTE * sum(step.task.nbytes for step in program.kernels())
    kinds = sorted(traffic, key=lambda kind: _value(flops, kind.sizes)) or [Calls({}, 1)]
    total = sum(kind.count for kind in kinds)
    ends = list(accumulate(Fraction(kind.count, total) for kind in kinds))
    count = max(_QUANTILES, *(len(named.sizes) for named in ranges.values()))
    cuts = sorted({*ends, *(Fraction(at, count) for at in range(count))})
    timeable = all(named.sizes or symbol.name in kinds[0].sizes for symbol, named in ranges.items())
    calls: list[_Call] = []
    for start, end in pairwise(cuts):
        occurred = kinds[bisect_left(ends, end)].sizes
        sizes = _valid_call(program, ranges, occurred, float(start + end) / 2)
        if sizes and (timeable or not calls or _value(work, sizes) <= _MOST_WORK):
            # A prompt and a token with a long past have like volumes, and unlike work.
            factors = [_value(flops, sizes)] if traffic else sizes.values()
            magnitude = sum(math.log(max(factor, 1)) for factor in factors)
            calls.append(_Call(sizes, end - start, magnitude))
    return calls


def _valid_call(
    program: Program, ranges: Mapping[Symbol, SizeRange], occurred: Sizes, place: float
) -> Sizes | None:
    for multiple in _MULTIPLES:
        call = {
            symbol.name: min(max(occurred[symbol.name], symbol.least), symbol.most)
            if symbol.name in occurred
            else _quantile(symbol, named, place, multiple)
            for symbol, named in ranges.items()
        }
        gaps = (
            (need.relation, _value(need.left - need.right, call)) for need in program.conditions
        )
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


def _split(calls: Sequence[_Call], most: int) -> list[list[_Call]]:
    """Into bands that are equally wide by ratio."""
    first, width = calls[0].magnitude, calls[-1].magnitude - calls[0].magnitude
    count = min(most, math.ceil(width / math.log(_NARROWEST_BAND)))
    if count < 2:
        return [list(calls)]

    def place(call: _Call) -> int:
        return min(int((call.magnitude - first) / width * count), count - 1)

    return [list(band) for _, band in groupby(calls, place)]


def _spread_out(band: Sequence[_Call]) -> tuple[Sizes, ...]:
    chosen = [_at(band, Fraction(2 * at + 1, 2 * CALLS_A_BAND)) for at in range(CALLS_A_BAND)]
    return tuple(call for at, call in enumerate(chosen) if call not in chosen[:at])


def _at(band: Sequence[_Call], place: Fraction) -> Sizes:
    """The sizes of the call that has this share of the band's weight before it."""
    ends = list(accumulate(call.weight for call in band))
    return band[bisect_right(ends, place * ends[-1])].sizes


def _weight(calls: Sequence[_Call]) -> Fraction:
    return sum((call.weight for call in calls), Fraction())


def _value(size: Size, call: Sizes) -> int:
    return typical(substitute(size, call))
