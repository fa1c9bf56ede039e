"""The matmul of a mixture of experts. Each picked matrix is read where it lies, once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.grouped_matmul import GroupedMatmul, unpacked
from tunecli.ops.task import Array, Task
from tunecli.schedules.cpu.blocks import Remembered, copy, edge_mask
from tunecli.schedules.cpu.blockwise.accumulators import PreparedRows
from tunecli.schedules.cpu.blockwise.plan import dots_of, rows_in_registers
from tunecli.schedules.cpu.blockwise.weights import PackedWeights, weight_packers
from tunecli.schedules.cpu.floats import converts_float16
from tunecli.schedules.cpu.panels import WeightPanels
from tunecli.schedules.cpu.tile import Lookahead, Tile
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import minimum
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_VECTORS = 2
_FLOAT_ROWS = 6
_USUAL_ROWS, _USUAL_PREFETCH = 48, 4096


class Grouped(Template[GroupedMatmul, CpuTarget]):
    """A parallel item is one panel of a group, for at most `rows` of the rows that picked it.

    `prefetch` is how many bytes ahead the weights are asked for.
    """

    name = "grouped"
    precisions = ("float32", "int4", "int8_blocks")
    open_sizes = True
    widens = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        if not isinstance(task, GroupedMatmul):
            return False
        return task.storage != "float16" or converts_float16(target)

    def knobs(self, task: GroupedMatmul, target: CpuTarget) -> Knobs:
        return {"rows": (12, 24, 48, 96), "prefetch": (1024, 2048, 4096, 8192)}

    def features(self, task: GroupedMatmul, config: Config, target: CpuTarget) -> Features:
        """The estimate is the time to read the picked weights, and least at the usual knobs."""
        weights = task.inputs[2].nbytes * min(task.m * task.picks / task.groups, 1)
        ratios = config["rows"] / _USUAL_ROWS, config["prefetch"] / _USUAL_PREFETCH
        slowness = 1 + 0.05 * float(np.abs(np.log2(ratios)).sum())
        seconds = (weights / 1e10 + task.flops / (8e9 * target.lanes)) / target.threads
        return Features(estimate_s=1e-6 + seconds * slowness)

    def packers(
        self, task: GroupedMatmul, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        product, width = task.product, _VECTORS * target.lanes
        if not isinstance(product, BlockwiseMatmul):
            return {"weight": EachGroup(WeightPanels(width, (0, 1), 1, target.lanes))}
        return {
            name: EachGroup(packer, product.bits if name == "weight" else 0)
            for name, packer in weight_packers(product, width).items()
        }

    def emit(self, k: CpuKernel, task: GroupedMatmul, config: Config, target: CpuTarget) -> None:
        _Nest(k, task, config).emit()


@dataclass(frozen=True)
class EachGroup:
    """Packs `[group, n, k]` one group at a time, each as a product's `[k, n]`."""

    packer: Packer
    bits: int = 0
    """Of the codes that its bytes hold, if they are codes."""

    def __call__(self, stack: Array) -> Array:
        groups = (self.packer((unpacked(own, self.bits) if self.bits else own).T) for own in stack)
        first = next(groups)
        packed = np.empty((len(stack), *first.shape), first.dtype)
        packed[0] = first
        for place, group in zip(packed[1:], groups, strict=True):
            place[...] = group
        return packed


class _SortedPicks:
    """The picks in order of group, cut into blocks of rows. Each thread sorts them for itself."""

    def __init__(self, k: CpuKernel, task: GroupedMatmul, most: int) -> None:
        self._k, total, ids = k, task.m * task.picks, k.operands["ids"]
        places = k.thread_scratch(task.groups, "int64")
        self._picks = k.thread_scratch(total, "int64")
        self._blocks = k.thread_scratch(3 * (minimum(total, task.groups) + total // most), "int64")
        with k.loop(task.groups) as group:
            k.store(places + group, 0)
        with k.loop(total) as pick:
            place = places + k.load(ids + pick)
            k.store(place, k.load(place) + 1)
        start, count = k.variable(0), k.variable(0)
        with k.loop(task.groups) as group:
            first, rows = start.get(), k.load(places + group)
            k.store(places + group, first)
            start.set(first + rows)
            with k.loop(0, rows, most) as done:
                for word, value in enumerate((group, first + done, k.minimum(rows - done, most))):
                    k.store(self._blocks + (3 * count.get() + word), value)
                count.set(count.get() + 1)
        self.count = count.get()
        with k.loop(total) as pick:
            place = places + k.load(ids + pick)
            k.store(self._picks + k.load(place), pick)
            k.store(place, k.load(place) + 1)

    def block(self, number: Value) -> tuple[Value, Pointer, Value]:
        """Its group, its picks, and how many those are."""
        group, first, rows = (self._k.load(self._blocks + (3 * number + word)) for word in range(3))
        return group, self._picks + first, rows


class _Nest:
    def __init__(self, k: CpuKernel, task: GroupedMatmul, config: Config) -> None:
        self.k, self.task, self.most, self.ahead = k, task, config["rows"], config["prefetch"]
        self.width = _VECTORS * k.target.lanes
        self.panels = ceil_div(task.n, self.width)
        self.x = k.thread_scratch(self.most * task.k)
        """The block's rows, side by side."""
        self.sums = k.thread_scratch(self.most * self.width)

    def emit(self) -> None:
        k, task, product = self.k, self.task, self.task.product
        picks, remembered, prepared = _SortedPicks(k, task, self.most), Remembered(k), None
        if isinstance(product, BlockwiseMatmul):
            prepared = PreparedRows(k, product, dots_of(product, k.target)[0], self.most)
        with k.parallel(picks.count * self.panels) as item:
            block, panel = item // self.panels, item % self.panels
            group, own, rows = picks.block(block)
            with remembered.unless_holding(block):
                with k.loop(rows) as row:
                    source = k.operands["x"] + k.load(own + row) // task.picks * task.k
                    copy(k, self.x + row * task.k, source, task.k)
                if prepared:
                    prepared.prepare(self.x, rows)
            number = group * self.panels + panel
            if prepared and isinstance(product, BlockwiseMatmul):
                self._by_blocks(product, prepared, number, rows)
            else:
                weights = k.operands["weight"] + number * (task.k * self.width)
                ahead = weights + self.ahead // Type(weights.dtype).itemsize
                self._by_floats(weights, rows, Lookahead(ahead, self.width))
            self._write(group, panel * self.width, own, rows)

    def _tiles(self, rows: Value, tallest: int) -> Iterator[tuple[Value, Tile]]:
        """Emits a `for` body for each tile, with its first row, and then stores the tile."""
        k = self.k
        with k.loop(0, rows, tallest) as first:
            for height in k.cases(k.minimum(rows - first, tallest), range(tallest, 0, -1)):
                tile = Tile(k, height, _VECTORS)
                yield first, tile
                tile.store(self.sums + first * self.width, self.width)

    def _by_floats(self, weights: Pointer, rows: Value, ahead: Lookahead | None = None) -> None:
        depth = self.task.k
        for first, tile in self._tiles(rows, _FLOAT_ROWS):
            left = [self.x + (first + row) * depth for row in range(tile.rows)]
            tile.multiply(left, weights, depth, right_step=self.width, unroll=2, ahead=ahead)

    def _by_blocks(
        self, product: BlockwiseMatmul, prepared: PreparedRows, panel: Value, rows: Value
    ) -> None:
        """A few float rows multiply the codes as they are loaded. For more, they are unpacked."""
        k, weights = self.k, PackedWeights(self.k, product, _VECTORS, self.ahead)
        tallest = min(rows_in_registers(_VECTORS, k.target), _FLOAT_ROWS)
        few: Value | bool = product.rounds_input or rows <= tallest**2
        with k.when(few):
            for first, tile in self._tiles(rows, tallest):
                prepared.multiply(tile, first, weights, panel)
        if isinstance(few, Value):
            floats = k.thread_scratch(product.blocks * product.block * self.width)
            with k.when(~few):
                with k.loop(product.blocks) as block:
                    weights.unpack(panel, block, floats + block * (product.block * self.width))
                self._by_floats(floats, rows)

    def _write(self, group: Value, column: Index, picks: Pointer, rows: Value) -> None:
        k, n, lanes = self.k, self.task.n, self.k.target.lanes
        for vector in range(_VECTORS):
            at = column + vector * lanes
            mask = edge_mask(k, n - at) if n % self.width else None
            bias = k.operands.get("bias")
            added = k.load(bias + (group * n + at), lanes, mask) if bias else None
            with k.loop(rows) as row:
                sums = k.load(self.sums + (row * self.width + vector * lanes), lanes)
                y = k.operands["y"] + (k.load(picks + row) * n + at)
                k.store(y, sums if added is None else sums + added, mask)
