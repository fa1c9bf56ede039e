"""Exact int8 products on x86 without VNNI, summed in int16 wherever that cannot overflow.

`pmaddubsw` leaves int16 sums, and widening each of them takes a second multiply. A *chain* is up to
eight words along the depth whose products are added in int16 and widened once, which is half again
as fast.

Take `centre` to be a usual value of `x`. By Cauchy and Schwarz, an int16 lane's sum over a chain is
at most the norm of its `x - centre` times that of its weights. The weights' norms are packed with
them, and those of `x` are measured once for all the columns. Where the product is too large, the
chain is multiplied as int16 by `pmaddwd`. In trained networks that is rare.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tunecli.ir.builder import Builder
from tunecli.ir.values import Pointer, Value
from tunecli.ops.task import Array
from tunecli.schedules.cpu.tile import Lookahead, Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.dots import added_in_order, byte_pairs, dot_named, joined_pairs, word_pairs
from tunecli.targets.cpu.kernel import CpuKernel

CHAIN = 8
"""The most words in one."""
LIMITS = 3
"""The int32 that `ChainedPanels` packs for each chain of a panel."""
_MOST_SQUARES, _PAIR_SUM, _PAIR_SQUARES = range(LIMITS)
_TOP = 2**15 - 1
_SAFE_PAIR = 128
"""Two weights of one sign that sum to no more cannot saturate, whatever `x` is."""
_WORDS = dot_named("int16", "pmaddwd")


@dataclass(frozen=True)
class ChainedPanels:
    """Repacks panels of words `[..., depth, width]`, whose depth is made of runs of `run` words.

    Each chain is preceded by a row with its int16 lanes' negated sums of weights. After all the
    panels come each chain's limits: the largest squared norm of `x - centre` that it allows, and of
    the pairs of weights that could saturate, the largest sum and the largest squared norm.
    """

    run: int

    def __call__(self, panels: Array) -> Array:
        width, chains = panels.shape[-1], ceil_div(self.run, CHAIN)
        words = np.zeros((panels.size // (self.run * width), chains * CHAIN, width), np.int32)
        words[:, : self.run] = panels.view(np.int32).reshape(-1, self.run, width)
        words = words.reshape(-1, CHAIN, width)
        pairs = words.view(np.int16)
        first, second = pairs << 8 >> 8, pairs >> 8
        sums = first + second
        squares = (first * first).view(np.uint16) + (second * second).view(np.uint16)
        unsafe = np.abs(sums) > _SAFE_PAIR
        largest = squares.sum(1, np.int32).max(1, initial=1)
        of_pairs = ((part * unsafe).max((1, 2)) for part in (np.abs(sums), squares))
        limits = np.stack([_TOP**2 // largest, *of_pairs], 1).astype(np.int32)
        rows = np.concatenate([(-sums.sum(1, np.int16, keepdims=True)).view(np.int32), words], 1)
        rows = rows.reshape(-1, chains * (CHAIN + 1), width)[:, : self.run + chains]
        return np.concatenate([rows, limits], axis=None).view(np.float32)


class Chains:
    """Adds `(x - centre) * weight` to a tile of int32 sums that lies in memory."""

    def __init__(
        self, k: CpuKernel, centre: Value, rows: int, width: int, *, short_weights: bool
    ) -> None:
        self._k, self._centre, self._width, self._short = k, centre, width, short_weights
        # Scratch, since LLVM would give a local array the registers that the chain needs.
        self.sums = k.thread_scratch(rows * width, "int32")
        self._widened = k.thread_scratch(2 * rows * CHAIN)
        self._centres = k.thread_scratch(4 * CHAIN, "int16")
        k.store(self._centres, k.broadcast(k.cast(centre, "int16"), 4 * CHAIN))

    def squared_norm(self, left: Sequence[Pointer], words: int) -> Value:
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
        return k.fold_lanes(k.bitcast(both, "int32"), k.maximum)

    def add(
        self,
        left: Sequence[Pointer],
        weights: Pointer,
        shape: tuple[int, int],
        fits: Value,
        unroll: int,
        ahead: Lookahead | None,
    ) -> None:
        """One chain, whose `shape` is its words and its vectors."""
        for narrow in self._k.cases(self._k.cast(fits, "int64"), (1, 0)):
            if narrow:
                self._add_in_int16(left, weights, *shape, unroll, ahead)
            else:
                self._add_in_int32(left, weights + self._width, *shape, ahead)

    def fits(self, squared_norm: Value, limits: Pointer) -> Value:
        k = self._k
        fits = squared_norm <= k.load(limits + _MOST_SQUARES)
        if self._short:
            return fits
        # `pmaddubsw` saturates on `x` itself, where the additions only wrap around.
        room = k.cast(k.maximum(_TOP - self._centre * k.load(limits + _PAIR_SUM), 0), "int64")
        pair = k.cast(k.load(limits + _PAIR_SQUARES), "int64")
        return fits & (k.cast(squared_norm, "int64") * pair < room * room)

    def _add_in_int16(
        self,
        left: Sequence[Pointer],
        weights: Pointer,
        words: int,
        vectors: int,
        unroll: int,
        ahead: Lookahead | None,
    ) -> None:
        k, width, lanes = self._k, self._width, self._k.target.lanes
        tile = Tile(k, len(left), vectors, replace(_WORDS, add=_add_halves))
        negated = (weights.as_dtype("int16") + 2 * lanes * vector for vector in range(vectors))
        starts = [k.load(one, 2 * lanes) * k.load(self._centres, 2 * lanes) for one in negated]
        for row, vector in tile.cells():
            tile.sums[row][vector].set(k.bitcast(starts[vector], "int32"))
        tile.multiply(left, weights + width, words, right_step=width, unroll=unroll, ahead=ahead)
        for row, vector in tile.cells():
            total, halves = self.sums + (row * width + vector * lanes), tile.sums[row][vector].get()
            k.store(total, k.load(total, lanes) + joined_pairs(k, k.bitcast(halves, "int16")))

    def _add_in_int32(
        self,
        left: Sequence[Pointer],
        weights: Pointer,
        words: int,
        vectors: int,
        ahead: Lookahead | None,
    ) -> None:
        """The even bytes of every word, and then the odd ones."""
        k, tile = self._k, Tile(self._k, len(left), vectors, _WORDS)
        halves = [
            [self._widened + (2 * row + odd) * CHAIN for row in range(tile.rows)] for odd in (0, 1)
        ]
        for row, *destinations in zip(left, *halves, strict=True):
            pairs = k.load(row.as_dtype("uint16"), 2 * words)
            for destination, values in zip(destinations, (pairs & 255, pairs >> 8), strict=True):
                k.store(destination.as_dtype("int16"), self._centred(k.cast(values, "int16")))
        tile.load(self.sums, self._width)
        for odd, rows in enumerate(halves):
            tile.dot = replace(_WORDS, add=partial(_add_bytes, odd))
            tile.multiply(
                rows, weights, words, right_step=self._width, ahead=None if odd else ahead
            )
        tile.store(self.sums, self._width)

    def _centred(self, values: Value) -> Value:
        return values - self._k.cast(self._centre, "int16")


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


def _add_halves(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    return added_in_order(k, k.bitcast(sums, "int16"), byte_pairs(k, left, right))


def _add_bytes(odd: int, k: Builder, sums: Value, left: Value, right: Value) -> Value:
    right = k.bitcast(right, "int16")
    return _WORDS.add(k, sums, left, (right if odd else right << 8) >> 8)
