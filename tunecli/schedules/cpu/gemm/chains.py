"""Exact int8 products on x86 without VNNI, summed in int16 wherever that cannot overflow.

`pmaddubsw` leaves int16 sums, and widening each of them takes a second multiply. A *chain* is up to
eight words along the depth whose products are added in int16 and widened once, which is half again
as fast.

Take `centre` to be a usual value of `x`. By Cauchy and Schwarz, an int16 lane's sum over a chain is
at most the norm of its `x - centre` times that of its weights. The weights' norms are packed with
them, and those of `x` are measured once for all the columns. Their product is the chain's *bound*.

- Below 2^15, nothing can overflow. In trained networks that is usual.
- Below 2^16, a sum that wrapped around must lie within the bound of 2^16, so a look at the sums
  shows whether they can be kept.
- Otherwise the chain is multiplied as int16, by `pmaddwd`.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tunecli.ir.builder import Builder
from tunecli.ir.math import any_lane
from tunecli.ir.types import Type
from tunecli.ir.values import Pointer, Value
from tunecli.ops.task import Array
from tunecli.schedules.cpu.tile import Lookahead, Tile, TileShape
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.dots import added_in_order, byte_pairs, dot_named, joined_pairs, word_pairs
from tunecli.targets.cpu.kernel import CpuKernel

CHAIN = 8
"""The most words in one."""
LIMITS = 4
"""The int32 that `ChainedPanels` packs for each chain of a panel."""
_NORM, _ONE_SIDED_NORM, _PAIR_SUM, _PAIR_NORM = range(LIMITS)
_TOP = 2**15 - 1
_WORTH_TRYING = 48_000
"""Above this bound, the look at the sums would fail more often than not."""
_SAFE_PAIR = 128
"""Two weights of one sign that sum to no more cannot saturate, whatever `x` is."""
_WORDS = dot_named("int16", "pmaddwd")


@dataclass(frozen=True)
class ChainedPanels:
    """Repacks panels of words `[..., depth, width]`, whose depth is made of runs of `run` words.

    Each chain is preceded by a row with its int16 lanes' negated sums of weights. After all the
    panels come each chain's limits, each the largest over its lanes: the norm of the weights, that
    of the weights of one sign, and of the pairs that could saturate, the sum and the norm.
    """

    run: int

    def __call__(self, panels: Array) -> Array:
        width, chains = panels.shape[-1], ceil_div(self.run, CHAIN)
        words = np.zeros((panels.size // (self.run * width), chains * CHAIN, width), np.int32)
        words[:, : self.run] = panels.view(np.int32).reshape(-1, self.run, width)
        words = words.reshape(-1, CHAIN, width)
        pairs = words.view(np.int16)
        first, second = pairs << 8 >> 8, pairs >> 8
        sums, squares = first + second, _squares(first, second)
        both = squares.sum(1, np.int32)
        positive = _squares(first.clip(0), second.clip(0)).sum(1, np.int32)
        unsafe = np.abs(sums) > _SAFE_PAIR
        pair_sum, pair = ((part * unsafe).max((1, 2)) for part in (np.abs(sums), squares))
        largest = both.max(1), np.maximum(positive, both - positive).max(1), pair
        norm, one_sided, pair_norm = (np.ceil(np.sqrt(part, dtype=float)) for part in largest)
        limits = np.stack([norm, one_sided, pair_sum, pair_norm], 1).astype(np.int32)
        rows = np.concatenate([(-sums.sum(1, np.int16, keepdims=True)).view(np.int32), words], 1)
        rows = rows.reshape(-1, chains * (CHAIN + 1), width)[:, : self.run + chains]
        return np.concatenate([rows, limits], axis=None).view(np.float32)


def _squares(first: Array, second: Array) -> Array:
    return (first * first).view(np.uint16) + (second * second).view(np.uint16)


@dataclass(frozen=True)
class Chain:
    """One chain of one register tile."""

    sums: Pointer
    left: Sequence[Pointer]
    weights: Pointer
    words: int
    vectors: int
    norm: Value
    """What `Chains.norm` gave for `left`."""
    limits: Pointer
    ahead: Lookahead | None
    is_whole: bool
    """It is all of the tile's sums, so there are none to add to."""


class Chains:
    """Adds `(x - centre) * weight` to tiles of int32 sums, which lie in memory."""

    def __init__(
        self, k: CpuKernel, centre: Value, shape: TileShape, unroll: int, *, short_weights: bool
    ) -> None:
        rows, width = shape.rows, shape.vectors * k.target.lanes
        self._k, self._centre, self._width, self._unroll = k, centre, width, unroll
        self._short = short_weights
        # Where no input is below the centre, weights of opposite signs can only cancel.
        self._own_norm = k.select(centre.eq(0), k.constant(_ONE_SIDED_NORM), _NORM)
        self._widened = k.thread_scratch(2 * rows * CHAIN)
        self._centres = k.thread_scratch(4 * CHAIN, "int16")
        k.store(self._centres, k.broadcast(k.cast(centre, "int16"), 4 * CHAIN))

    def norm(self, left: Sequence[Pointer], words: int) -> Value:
        """Of `x - centre`, the largest that an int16 lane meets in any of these rows."""
        k, lanes, norms = self._k, self._k.target.lanes, []
        for row in left:
            values = self._centred(k.cast(k.load(row.as_dtype("uint8"), 4 * words), "int16"))
            nothing, squares = k.constant(0, values.type), []
            for start in range(0, 4 * words, 2 * lanes):
                picks = [min(start + lane, 4 * words) for lane in range(2 * lanes)]
                piece = k.shuffle(values, nothing, picks)
                squares.append(word_pairs(k, piece, piece))
            # The two int16 lanes of a word take turns, so they are added up as halves of an int64.
            norms.append(k.bitcast(reduce(operator.add, squares), "int64"))
        both = _lane_sums(k, norms)
        largest = k.cast(k.fold_lanes(k.bitcast(both, "int32"), k.maximum), "float32")
        return k.cast(k.intrinsic("sqrt", largest), "int32") + 1

    def add(self, chain: Chain) -> None:
        k, limits = self._k, chain.limits
        bound, done = chain.norm * k.load(limits + self._own_norm), k.variable(False, Type("bool"))
        hopeful = bound <= _WORTH_TRYING
        if not self._short:
            # `pmaddubsw` saturates on `x` itself, where the additions only wrap around.
            of_centre = self._centre * k.load(limits + _PAIR_SUM)
            hopeful &= of_centre + chain.norm * k.load(limits + _PAIR_NORM) <= _TOP
        with k.when(hopeful), k.forever() as attempt:
            halves = self._sum_in_int16(chain)
            with k.when(bound > _TOP):
                sizes = (k.cast(_absolute(k, half), "uint16") for half in halves.values())
                limit = k.cast(2**16 - bound, "uint16")
                attempt.leave_if(any_lane(k, reduce(k.maximum, sizes) >= limit))
            for offset, half in halves.items():
                total = joined_pairs(k, half)
                if not chain.is_whole:
                    total += k.load(chain.sums + offset, k.target.lanes)
                k.store(chain.sums + offset, total)
            done.set(True)
            attempt.leave_if(done.get())
        with k.when(~done.get()):
            self._add_in_int32(chain)

    def _sum_in_int16(self, chain: Chain) -> dict[int, Value]:
        """By their offsets in `sums`."""
        k, width, lanes = self._k, self._width, self._k.target.lanes
        tile = Tile(k, len(chain.left), chain.vectors, replace(_WORDS, add=_add_halves))
        for vector in range(chain.vectors):
            negated = k.load((chain.weights + vector * lanes).as_dtype("int16"), 2 * lanes)
            start = k.bitcast(negated * k.load(self._centres, 2 * lanes), "int32")
            for row in tile.sums:
                row[vector].set(start)
        tile.multiply(
            chain.left,
            chain.weights + width,
            chain.words,
            right_step=width,
            unroll=self._unroll,
            ahead=chain.ahead,
        )
        return {
            row * width + vector * lanes: k.bitcast(tile.sums[row][vector].get(), "int16")
            for row, vector in tile.cells()
        }

    def _add_in_int32(self, chain: Chain) -> None:
        """The even bytes of every word, and then the odd ones."""
        k, width = self._k, self._width
        tile = Tile(k, len(chain.left), chain.vectors, _WORDS)
        halves = [
            [self._widened + (2 * row + odd) * CHAIN for row in range(tile.rows)] for odd in (0, 1)
        ]
        for row, *destinations in zip(chain.left, *halves, strict=True):
            pairs = k.load(row.as_dtype("uint16"), 2 * chain.words)
            for destination, values in zip(destinations, (pairs & 255, pairs >> 8), strict=True):
                k.store(destination.as_dtype("int16"), self._centred(k.cast(values, "int16")))
        if not chain.is_whole:
            tile.load(chain.sums, width)
        for odd, rows in enumerate(halves):
            tile.dot, ahead = (
                replace(_WORDS, add=partial(_add_bytes, odd)),
                None if odd else chain.ahead,
            )
            tile.multiply(rows, chain.weights + width, chain.words, right_step=width, ahead=ahead)
        tile.store(chain.sums, width)

    def _centred(self, values: Value) -> Value:
        return values - self._k.load(self._centres, values.type.lanes)


def _lane_sums(k: CpuKernel, vectors: list[Value]) -> Value:
    """A vector that holds the sum of each one's lanes, some perhaps twice. They share shuffles."""
    lanes = vectors[0].type.lanes
    evens, odds = (
        [lane // 2 * 2 + odd + lane % 2 * lanes for lane in range(lanes)] for odd in (0, 1)
    )
    found = []
    for first, second in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False):
        both = k.shuffle(first, second, evens) + k.shuffle(first, second, odds)
        while (count := both.type.lanes) > 2:
            low, high = range(count // 2), range(count // 2, count)
            both = k.shuffle(both, both, low) + k.shuffle(both, both, high)
        found.append(k.bitcast(both, "int32"))
    return reduce(k.maximum, found)


def _absolute(k: Builder, x: Value) -> Value:
    return k.maximum(x, -x)


def _add_halves(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    return added_in_order(k, k.bitcast(sums, "int16"), byte_pairs(k, left, right))


def _add_bytes(odd: int, k: Builder, sums: Value, left: Value, right: Value) -> Value:
    right = k.bitcast(right, "int16")
    return _WORDS.add(k, sums, left, (right if odd else right << 8) >> 8)
