"""The three stages of a float32 Winograd kernel: transform, multiply and restore."""

from tunecli.ir.types import Type
from tunecli.ir.values import Index, Pointer, Value
from tunecli.schedules.cpu.blocks import edge_mask, vector_steps, zeros
from tunecli.schedules.cpu.output import Output
from tunecli.schedules.cpu.panels import panel_cases
from tunecli.schedules.cpu.tile import Cursor, Tile, unrolled
from tunecli.schedules.cpu.winograd.guard import PatchGuard
from tunecli.schedules.cpu.winograd.patches import PatchNest
from tunecli.schedules.cpu.winograd.plan import Plan
from tunecli.schedules.epilogue import apply_epilogue
from tunecli.targets.cpu.dots import FMA
from tunecli.targets.cpu.kernel import CpuKernel


class WinogradNest(PatchNest):
    def __init__(self, k: CpuKernel, plan: Plan) -> None:
        super().__init__(k, plan, FMA, plan.block_floats)
        self.zeros = zeros(k, max(plan.conv.in_channels, plan.width))
        self.discarded = k.thread_scratch(plan.width)
        """Where the outputs of a patch go that hang over the map's edge."""
        self.guard = PatchGuard(k, plan, self.zeros)

    def transform(self, inputs: Pointer, first: Index, member: Index) -> None:
        k, plan, channels = self.k, self.plan, self.plan.conv.in_channels
        down, along = plan.rows.transform, plan.columns.transform
        patch = first + member
        if plan.columns.overhang:
            patch = k.minimum(patch, plan.patches - 1)
        sources = [
            k.select(exists, k.operands["x"] + pixel * channels, self.zeros)
            for pixel, exists in self._pixels(patch, reading=True)
        ]
        destination = inputs + member * plan.input_pitch
        squares = k.variable(0, Type("float32", self.lanes))
        for start, mask in vector_steps(k, channels):
            columns = []
            for at in range(along.points):
                pixels = sources[at :: along.points]
                loaded = [k.load(pixel + start, self.lanes, mask) for pixel in pixels]
                column_squares = loaded[0] * loaded[0]
                for value in loaded[1:]:
                    column_squares = k.fma(value, value, column_squares)
                squares.set(squares.get() + column_squares)
                columns.append(down.inputs(k, loaded))
            for row, values in enumerate(zip(*columns, strict=True)):
                for at, value in enumerate(along.inputs(k, values)):
                    k.store(
                        destination + start + (row * along.points + at) * plan.input_plane, value
                    )
        self.guard.measure(inputs + (plan.measures_offset + 2 * member), patch, squares.get())

    def multiply(self, inputs: Pointer, panel: Index, count: Index) -> None:
        """Every point's product, for one panel of one block."""
        k, plan = self.k, self.plan
        weights = k.operands["weight"] + panel * plan.panel_floats
        if plan.evaluated[1]:
            for columns in panel_cases(k, panel, plan.conv.out_channels, plan.width):
                with k.loop(plan.points) as point, k.loop(plan.depths.parts) as depth:
                    self._multiply_point(inputs, weights, point, depth, count, columns)
        elif plan.evaluated[0]:
            with k.loop(plan.rows.transform.points) as row, k.loop(plan.depths.parts) as depth:
                self._multiply_row(inputs, weights, row, depth, count)
        else:
            with k.loop(plan.depths.parts) as depth, k.loop(plan.rows.transform.points) as row:
                self._multiply_row(inputs, weights, row, depth, count)

    def _multiply_row(
        self, inputs: Pointer, weights: Pointer, row: Value, depth: Value, count: Index
    ) -> None:
        """One row of points together, since their weights come from the same three taps."""
        k, plan, lanes = self.k, self.plan, self.lanes
        down, along = plan.rows.transform, plan.columns.transform
        channel, half = plan.depths.begin(k, depth), plan.evaluated[0]
        floats = (3 if half else 9) * lanes
        block = weights + (row * plan.conv.in_channels * half + channel) * floats
        # At 0 and at infinity the transform down the rows is just the first or the last tap.
        outermost = half or row.eq(0) | row.eq(down.points - 1)
        for number, first, rows in self._tiles(count):
            tiles = [Tile(k, rows, 1) for _ in range(along.points)]
            point = row * along.points
            left = inputs + (point * plan.input_plane + first * plan.input_pitch + channel)
            products = self.products + (point * plan.product_plane + first * lanes)
            for at, tile in enumerate(tiles):
                self._resume(tile, products + at * plan.product_plane, lanes, depth)
            turns = self._tiles_high * (1 if half else down.points)
            turn = number if half else row * self._tiles_high + number
            ahead = self._lookahead(block, floats, turn, turns)
            for plain in k.cases(outermost, (True, False)):
                start = block if half or not plain else block + k.select(row.eq(0), 0, 6 * lanes)
                place = None if plain else self._row_point(row)
                unroll = plan.unroll if len(plan.depths.sizes) == 1 else 1
                cursors = stored, patches = Cursor(k, start, floats), Cursor(k, left, 1)
                for _, step in unrolled(k, plan.depths.size(k, depth), unroll, cursors, ahead):
                    taps = self._taps(stored.at(step), place)
                    for at, weight in enumerate(along.weights(k, taps)):
                        source = patches.at(step) + at * plan.input_plane
                        for patch, (total,) in enumerate(tiles[at].sums):
                            value = k.load(source + patch * plan.input_pitch)
                            total.set(k.fma(value, weight, total.get()))
            for at, tile in enumerate(tiles):
                tile.store(products + at * plan.product_plane, lanes)

    def _row_point(self, row: Value) -> Value:
        """Where a middle row of points lies, in the units of the scaled taps."""
        k, down = self.k, self.plan.rows.transform
        ratios = [point / down.pairs[0] for point in down.signed_points]
        return k.extract(k.vector(ratios, "float32"), row - 1)

    def _taps(self, weights: Pointer, place: Value | None) -> list[Value]:
        """Three taps along a row: as stored, or evaluated from three rows of them."""
        k, lanes = self.k, self.lanes
        if place is None:
            return [k.load(weights + tap * lanes, lanes) for tap in range(3)]
        taps = []
        for tap in range(3):
            first, middle, last = (
                k.load(weights + (3 * at + tap) * lanes, lanes) for at in range(3)
            )
            taps.append(k.fma(k.fma(last, place, middle), place, first))
        return taps

    def finish(self, inputs: Pointer, first: Index, count: Index, panel: Index) -> None:
        """Write one panel of a block's outputs, and write them again where Winograd is unsafe."""
        k, measures = self.k, inputs + self.plan.measures_offset
        with k.loop(count) as member:
            self._restore(first, member, panel)
        with k.loop(count) as member, k.when(~self.guard.is_safe(measures + 2 * member)):
            self.guard.convolve(first + member, panel)

    def _restore(self, first: Index, member: Value, panel: Index) -> None:
        """Transform one patch's products back, and finish its outputs."""
        k, plan, lanes, conv = self.k, self.plan, self.lanes, self.plan.conv
        down, along = plan.rows.transform, plan.columns.transform
        output = Output.of(k, conv.epilogue, conv.out_channels).at(0, panel * plan.width)
        targets = []
        for pixel, exists in self._pixels(first + member, reading=False):
            at = output.at(pixel, 0)
            residual = at.residual and k.select(exists, at.residual, self.zeros)
            targets.append((k.select(exists, at.y, self.discarded), residual))
        columns = k.minimum(conv.out_channels - panel * plan.width, plan.width)
        with k.loop(0, columns, lanes) as column:
            vector = (panel * plan.width + column) // lanes
            for present in panel_cases(k, vector, conv.out_channels, lanes):
                mask = edge_mask(k, present)
                products = self.products + (member * plan.width + column)
                restored = [
                    down.results(
                        k,
                        [
                            k.load(products + point * plan.product_plane, lanes)
                            for point in range(at, plan.points, along.points)
                        ],
                        plan.evaluated[0],
                    )
                    for at in range(along.points)
                ]
                values = (
                    value
                    for row in zip(*restored, strict=True)
                    for value in along.results(k, row, plan.evaluated[1])
                )
                bias = output.at(0, column).bias_vector(mask)
                for value, (y, residual) in zip(values, targets, strict=True):
                    added = k.load(residual + column, lanes, mask) if residual else None
                    biased = value + bias if output.bias else value
                    k.store(y + column, apply_epilogue(k, conv.epilogue, biased, added), mask)
