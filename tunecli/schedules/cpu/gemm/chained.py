"""Matmul and direct convolution in int8, by the chains of `chains.py`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tunecli.ir.types import INT32, Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.narrow import Narrow
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Remembered, unravel
from tunecli.schedules.cpu.cost import spilled
from tunecli.schedules.cpu.gemm.chains import CHAIN, LIMITS, Chain, ChainedPanels, Chains
from tunecli.schedules.cpu.gemm.dense_windows import DenseWindows, as_gathered, window_matrix
from tunecli.schedules.cpu.gemm.direct import product_knobs
from tunecli.schedules.cpu.gemm.narrow import NarrowDirect, in_words, whole_depth
from tunecli.schedules.cpu.gemm.plan import Blocking, demand_of
from tunecli.schedules.cpu.narrow_input import narrow_input
from tunecli.schedules.cpu.narrow_output import NarrowOutput, narrow_output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import LINE_FLOATS, Lookahead, Tile, share_of
from tunecli.schedules.cpu.windows import Padding, Reader, WindowReader, windows_of
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Packer
from tunecli.targets.cpu.dots import dot_named, repeated
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.products import wants_short_weights
from tunecli.targets.target import CpuTarget

_MIDDLE = 128
"""The centre of rows that each have a zero point of their own."""
_FROM_MIDDLE = replace(dot_named("int8", "pmaddubsw"), left_offset=_MIDDLE)
_SLOWNESS = 1.2
"""Of a step in a chain, over one in float32."""
_ROW_OVERHEAD = 0.6
"""What checking and starting a chain costs, in rows of a tile."""
_TILES_TOGETHER = 12
"""Their sums are finished in one loop, which has the registers to itself."""
_GATHERED_SIZES = 6
"""The smallest choices of `tiles`, whose gathered windows stay in the nearer caches."""
_MEASURING_CYCLES = 4
"""For each row of each chain."""


class Chained(NarrowDirect):
    """The knobs are the direct template's. `unroll` is within a chain."""

    name = "chained"
    precisions = ("int8",)

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return super().supports(task, target) and wants_short_weights(target)

    def knobs(self, task: Narrow, target: CpuTarget) -> Knobs:
        knobs = dict(product_knobs(in_words(as_gathered(task)), target, spare=2))
        del knobs["depth"]
        if as_gathered(task) != task:
            knobs["tiles"] = knobs["tiles"][:_GATHERED_SIZES]
        return knobs | {"order": ("rows", "columns"), "unroll": (2, 4, CHAIN)}

    def rejects(self, task: Narrow, config: Config, target: CpuTarget) -> str | None:
        return super().rejects(as_gathered(task), config, target)

    def packers(self, task: Narrow, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        product = as_gathered(task)
        panels = super().packers(product, config, target)["weight"]
        chained = _InTurn(panels, ChainedPanels(windows_of(in_words(product)).run))
        return {"weight": chained if product == task else _InTurn(window_matrix, chained)}

    def emit(self, k: CpuKernel, task: Narrow, config: Config, target: CpuTarget) -> None:
        blocking = _blocking(task, config, target)
        source = narrow_input(k, task)
        centre = source.zero if isinstance(source.zero, Value) else k.constant(_MIDDLE, INT32)
        padding = Padding(repeated(k, centre), counts=k.constant(False, Type("bool")))
        windows = WindowReader(k, windows_of(in_words(task)), source.words, padding)
        reader: WindowReader | DenseWindows = windows
        if as_gathered(task) != task:
            most = blocking.row_blocks.largest * blocking.shape.rows
            reader = DenseWindows(k, windows, task.channels[0], most)
        short = task.formats.short_weights
        chains = Chains(k, centre, blocking.shape, blocking.unroll, short_weights=short)
        nest = _Nest(k, blocking, reader, chains, config["prefetch"])
        rows, columns = blocking.row_blocks, blocking.column_blocks
        with (
            narrow_output(k, task, source) as output,
            k.parallel(rows.parts * columns.parts) as item,
        ):
            if blocking.rows_first:
                row_block, column_block = unravel(item, (rows.parts, columns.parts))
            else:
                column_block, row_block = unravel(item, (columns.parts, rows.parts))
            with columns.loop(k, column_block) as panel:
                nest.panel(output, row_block, panel)

    def features(self, task: Narrow, config: Config, target: CpuTarget) -> Features:
        blocking = _blocking(task, config, target)
        rows, columns, windows = blocking.row_blocks, blocking.column_blocks, blocking.windows
        demand = demand_of(blocking, config["prefetch"], target, task.outputs[0].nbytes)
        chains = len(windows.offsets) * ceil_div(windows.run, CHAIN)
        # A thread measures a block of rows again whenever it comes to another.
        turns = min(columns.parts, 1 + (target.threads - 1) / rows.parts)
        turns = turns if blocking.rows_first or rows.parts == 1 else columns.parts
        measuring = windows.pixels * chains * max(turns, windows.conv.groups)
        measuring *= 1 if as_gathered(task) == task else 2
        spread, y = 1 + chains / blocking.depth, task.outputs[0]
        slowness = _SLOWNESS * spread * (1 + _ROW_OVERHEAD / blocking.shape.rows)
        # Each panel writes a few bytes of every row, so a large block's lines are fetched again.
        passes = max(4 * LINE_FLOATS / (blocking.width * Type(y.dtype).itemsize), 1)
        refetched = y.nbytes * passes * spilled(y.nbytes / rows.parts, target.l2_bytes // 2)
        demand = replace(
            demand,
            cycles=demand.cycles * slowness + measuring * _MEASURING_CYCLES,
            far_bytes=demand.far_bytes + refetched / 2,
            cold_bytes=demand.cold_bytes * spread,
        )
        features = self._features(task, config, target, blocking, demand)
        # A chain widens its sums once, where the dot product multiplies to do so at every step.
        return replace(features, work=features.work * (CHAIN + 1) / (2 * CHAIN))


def _blocking(task: Narrow, config: Config, target: CpuTarget) -> Blocking:
    return Blocking(in_words(as_gathered(task)), whole_depth(task, config), target)


@dataclass(frozen=True)
class _InTurn:
    first: Packer
    second: Packer

    def __call__(self, weight: Array) -> Array:
        return self.second(self.first(weight))


class _Nest:
    def __init__(
        self, k: CpuKernel, blocking: Blocking, reader: Reader[Any], chains: Chains, prefetch: str
    ) -> None:
        self.k, self.blocking, self.reader, self.chains = k, blocking, reader, chains
        self.prefetch, windows = prefetch, blocking.windows
        self.run_chains = ceil_div(windows.run, CHAIN)
        self.tile_chains = len(windows.offsets) * self.run_chains
        self.panel_rows = blocking.depth + self.tile_chains
        self.norms = k.thread_scratch(blocking.row_blocks.largest * self.tile_chains, "int32")
        """Of each chain of each tile in the row block that this thread last measured."""
        self.measured = Remembered(k)
        self.sums = k.thread_scratch(
            _TILES_TOGETHER * blocking.shape.rows * blocking.width, "int32"
        )

    def panel(self, output: NarrowOutput, row_block: Index, panel: Value) -> None:
        k, blocking = self.k, self.blocking
        groups, rows = blocking.windows.conv.groups, blocking.row_blocks
        group, own = unravel(panel, (groups, blocking.group_panels))
        top, tiles = rows.begin(k, row_block), rows.size(k, row_block)
        with self.measured.unless_holding(row_block * groups + group):
            if isinstance(self.reader, DenseWindows):
                first = blocking.tiles.begin(k, top)
                self.reader.gather(first, blocking.tiles.begin(k, top + tiles) - first)
            with k.loop(tiles) as member:
                self._measure(member + top, group, self.norms + member * self.tile_chains)
        output = output.at(0, group * blocking.group_columns + own * blocking.width)
        for columns in panel_cases(k, own, blocking.group_columns, blocking.width):
            with k.loop(0, tiles, _TILES_TOGETHER) as begin:
                end = k.minimum(begin + _TILES_TOGETHER, tiles)
                first = blocking.tiles.begin(k, begin + top)
                with k.loop(begin, end) as member:
                    sums = (
                        self.sums + (blocking.tiles.begin(k, member + top) - first) * blocking.width
                    )
                    norms = self.norms + member * self.tile_chains
                    place = _Place(member + top, group, panel, norms, sums)
                    self._tile(place, output, columns, self._lookahead(panel, member, tiles))
                count = blocking.tiles.begin(k, end + top) - first
                output.at(first, 0).finish_stored(self.sums, blocking.width, count, columns)

    def _chains(
        self, tile: Index, height: int, group: Index
    ) -> Iterator[tuple[Index, Index, list[Pointer], int]]:
        """Emits a `for` body for each chain: its number, first row in a panel, inputs and words."""
        k, blocking, windows = self.k, self.blocking, self.blocking.windows
        corners = self.reader.corners(
            blocking.tiles.begin(k, tile),
            height,
            in_one_line=windows.evenly_spaced(blocking.tiles),
            group=group,
        )
        whole, rest = divmod(windows.run, CHAIN)
        with k.loop(len(windows.offsets)) as segment, self.reader.segment(corners, segment) as runs:

            def chain(at: Index, words: int) -> tuple[Index, Index, list[Pointer], int]:
                number = segment * self.run_chains + at
                row = segment * windows.run + at * CHAIN + number
                return number, row, [run + at * CHAIN for run in runs], words

            if whole:
                with k.loop(whole) as at:
                    yield chain(at, CHAIN)
            if rest:
                yield chain(whole, rest)

    def _measure(self, tile: Value, group: Index, norms: Pointer) -> None:
        k, tiles = self.k, self.blocking.tiles
        for height in k.cases(tiles.size(k, tile), tiles.sizes):
            for number, _, left, words in self._chains(tile, height, group):
                k.store(norms + number, self.chains.norm(left, words))

    def _tile(
        self,
        place: "_Place",
        output: NarrowOutput,
        columns: int,
        ahead: Lookahead | None,
    ) -> None:
        k, blocking, chains = self.k, self.blocking, self.chains
        first, rows = blocking.tiles.begin(k, place.tile), blocking.tiles.size(k, place.tile)
        vectors, weights = ceil_div(columns, k.target.lanes), self._weights(place.panel)
        limits = self._weights(blocking.column_blocks.total).as_dtype("int32")
        limits += place.panel * (self.tile_chains * LIMITS)
        offsets = isinstance(output.source.zero, Pointer)
        is_whole = self.tile_chains == 1 and not (offsets or blocking.windows.checked)
        for height in k.cases(rows, blocking.tiles.sizes):
            start = Tile(k, height, vectors, _FROM_MIDDLE)
            if offsets:
                output.at(first, 0).start(start, columns)
            if not is_whole:
                start.store(place.sums, blocking.width)
            if self.prefetch in ("output", "both"):
                output.at(first, 0).prefetch(height, columns)
            for number, row, left, words in self._chains(place.tile, height, place.group):
                chain = Chain(
                    place.sums,
                    left,
                    weights + row * blocking.width,
                    words,
                    vectors,
                    k.load(place.norms + number),
                    limits + number * LIMITS,
                    ahead and ahead.moved(row - number),
                    is_whole,
                )
                chains.add(chain)

    def _weights(self, panel: Index) -> Pointer:
        start = self.k.operands["weight"].as_dtype("float32")
        return start + panel * (self.panel_rows * self.blocking.width)

    def _lookahead(self, panel: Value, member: Value, tiles: Index) -> Lookahead | None:
        """The next panel, shared out over this one's tiles."""
        if self.prefetch not in ("weights", "both"):
            return None
        depth = self.blocking.depth
        floats = ceil_div(self.panel_rows * self.blocking.width, depth)
        return share_of(self._weights(panel + 1), depth, floats, member, tiles)


@dataclass(frozen=True)
class _Place:
    tile: Value
    group: Index
    panel: Value
    norms: Pointer
    sums: Pointer
