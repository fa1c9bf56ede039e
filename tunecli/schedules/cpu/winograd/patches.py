"""What Winograd kernels of any format share: their parallel loops, and each point's product."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import Remembered, Split, unravel, within
from tunecli.schedules.cpu.tile import Lookahead, Tile
from tunecli.schedules.cpu.winograd.plan import PatchAxis, Plan
from tunecli.schedules.indexing import ceil_div
from tunecli.targets.cpu.dots import Dot
from tunecli.targets.cpu.kernel import CpuKernel

_LOOKAHEAD_FLOATS = 4096


class PatchNest(ABC):
    def __init__(self, k: CpuKernel, plan: Plan, dot: Dot, block_words: int) -> None:
        """`block_words` is the room that a block's transformed inputs take."""
        self.k, self.plan, self.dot, self.lanes = k, plan, dot, k.target.lanes
        self.products = k.thread_scratch(plan.points * plan.product_plane)
        self._block_words, self._transformed = block_words, Remembered(k)
        self._inputs = (
            k.shared_scratch(plan.blocks.parts * block_words)
            if plan.shared
            else k.thread_scratch(block_words)
        )

    @abstractmethod
    def transform(self, inputs: Pointer, first: Index, member: Index) -> None:
        """One patch of the block that starts at the patch `first`."""

    def transform_together(self) -> None:
        """All patches in a parallel loop of their own, if the config shares them."""
        k, plan, blocks = self.k, self.plan, self.plan.blocks
        if not plan.shared:
            return
        with k.parallel(blocks.parts * plan.transformed) as item:
            block, member = unravel(item, (blocks.parts, plan.transformed))
            with k.when(k.compare("<", member, blocks.size(k, block) + plan.columns.overhang)):
                inputs = self._inputs + block * self._block_words
                self.transform(inputs, blocks.begin(k, block), member)

    def items(self) -> Iterator[tuple[Pointer, Index, Index, Index]]:
        """Emits a parallel `for` body: a block's inputs, first patch and patches, and a panel."""
        k, plan, blocks, inputs = self.k, self.plan, self.plan.blocks, self._inputs
        with k.parallel(blocks.parts * plan.panels) as item:
            if plan.rows_first:
                block, panel = unravel(item, (blocks.parts, plan.panels))
            else:
                panel, block = unravel(item, (plan.panels, blocks.parts))
            first, count = blocks.begin(k, block), blocks.size(k, block)
            if plan.shared:
                inputs += block * self._block_words
            else:
                with (
                    self._transformed.unless_holding(block),
                    k.loop(count + plan.columns.overhang) as member,
                ):
                    self.transform(inputs, first, member)
            yield inputs, first, count, panel

    def _pixels(self, patch: Index, reading: bool) -> Iterator[tuple[Index, Value]]:
        """A patch's inputs or outputs row by row: the pixel's number, and whether it exists."""
        k, plan = self.k, self.plan
        image, row, column = plan.corner(k, patch)

        def line(along: PatchAxis, start: Index) -> tuple[int, list[tuple[Index, Value]]]:
            axis, spacing, transform = along.axis, along.spacing, along.transform
            size, count = (
                (axis.size, transform.points) if reading else (axis.output, transform.outputs)
            )
            positions = [start + (at * spacing - axis.pad_before * reading) for at in range(count)]
            if not reading and not along.overhang and size % (spacing * transform.outputs) == 0:
                return size, [(position, k.compare("==", 0, 0)) for position in positions]
            return size, [(position, within(k, position, size)) for position in positions]

        (height, rows), (width, columns) = line(plan.rows, row), line(plan.columns, column)
        for y, row_exists in rows:
            for x, column_exists in columns:
                yield (image * height + y) * width + x, row_exists & column_exists

    def _tiles(self, count: Index) -> Iterator[tuple[Value, Value, int]]:
        """Emits a `for` body for a block's even register tiles: number, first row and height."""
        k, plan = self.k, self.plan
        (count,) = k.unify(count)
        tiles = (count + plan.shape.rows - 1) // plan.shape.rows
        size, longer = count // tiles, count % tiles
        with k.loop(tiles) as number:
            first = number * size + k.minimum(number, longer)
            for rows in k.cases(size + k.cast(number < longer, "int64"), plan.tile_rows):
                yield number, first, rows

    def _lookahead(self, block: Pointer, floats: int, turn: Index, turns: int) -> Lookahead | None:
        """Weights are read in order. Each of the turns over a block prefetches its share."""
        if not self.plan.prefetch:
            return None
        depth = self.plan.depths.largest
        distance = max(depth * floats, _LOOKAHEAD_FLOATS)
        return Lookahead(block + distance, ceil_div(floats, turns)).moved(turn * depth)

    @property
    def _tiles_high(self) -> int:
        return Split.at_most(min(self.plan.typical_blocks.sizes), self.plan.shape.rows).parts

    def _resume(self, tile: Tile, products: Pointer, pitch: int, depth: Value) -> None:
        if self.plan.depths.parts > 1:
            with self.k.when(depth > 0):
                tile.load(products, pitch)

    def _multiply_point(
        self,
        inputs: Pointer,
        weights: Pointer,
        point: Value,
        depth: Value,
        count: Index,
        columns: int,
    ) -> None:
        k, plan = self.k, self.plan
        channel = plan.depths.begin(k, depth)
        groups, spacing = plan.columns.groups, plan.columns.spacing
        step = groups * plan.width
        block = weights + (point * plan.conv.in_channels + channel) * step
        for number, first, rows in self._tiles(count):
            tile = Tile(k, rows, ceil_div(columns, self.lanes), self.dot)
            left = inputs + (point * plan.input_plane + first * plan.input_pitch + channel)
            products = self.products + (point * plan.product_plane + first * plan.width)
            self._resume(tile, products, plan.width, depth)
            with k.loop(groups) as group:
                turn, turns = number * groups + group, self._tiles_high * groups
                shifted = left + group * (spacing * plan.input_pitch)
                tile.multiply(
                    [shifted + row * plan.input_pitch for row in range(rows)],
                    block + group * plan.width,
                    plan.depths.size(k, depth),
                    right_step=step,
                    unroll=plan.unroll if len(plan.depths.sizes) == 1 else 1,
                    ahead=self._lookahead(block, step, turn, turns),
                )
            tile.store(products, plan.width)
