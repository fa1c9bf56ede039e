"""A depthwise convolution fused with its neighbours through a few lines in the cache."""

from collections.abc import Mapping

from tunecli.ir.values import Index, Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.separable import Separable
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Split, unravel, within
from tunecli.schedules.cpu.cost import Demand, spilled, step_cycles
from tunecli.schedules.cpu.depthwise.line import Inputs, LineWriter
from tunecli.schedules.cpu.depthwise.template import VectorWeights, line_cycles, pixel_choices
from tunecli.schedules.cpu.output import Output, activation_cost
from tunecli.schedules.cpu.panels import WeightPanels, panel_cases
from tunecli.schedules.cpu.tile import Lookahead, Tile, TileShape, tile_choices, tile_shape
from tunecli.schedules.cpu.windows import WindowReader, Windows, windows_of
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import Size, typical
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget


class FusedSeparable(Template[Separable, CpuTarget]):
    """A parallel item is `lines` output lines, each taken through all the stages.

    A thread keeps the expanded lines that the window covers in a ring, so going on to the next
    line expands only those that are new.
    """

    name = "separable"
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, Separable)

    def knobs(self, task: Separable, target: CpuTarget) -> Knobs:
        tiles = {
            f"{stage}_tile": tile_choices(target, conv.axes[-1].output, conv.out_channels)
            for stage, conv in _dense_stages(task).items()
        }
        return {
            **tiles,
            "pixels": pixel_choices(task.depthwise, target),
            "lines": (1, 2, 4, 8),
            "unroll": (1, 2, 4),
            "prefetch": (False, True),
        }

    def packers(self, task: Separable, config: Config, target: CpuTarget) -> Mapping[str, Packer]:
        dense = {
            f"{stage}.weight": WeightPanels(
                tile_shape(config[f"{stage}_tile"]).vectors * target.lanes,
                Windows(conv).weight_order,
            )
            for stage, conv in _dense_stages(task).items()
        }
        return {**dense, "depthwise.weight": VectorWeights(target.lanes)}

    def emit(self, k: CpuKernel, task: Separable, config: Config, target: CpuTarget) -> None:
        nest, blocks = _Nest(k, task, config), _line_blocks(task, config)
        with k.parallel(blocks.parts) as block, blocks.loop(k, block) as line:
            nest.find_lines(line)
            nest.depthwise(line)
            nest.project(line)

    def features(self, task: Separable, config: Config, target: CpuTarget) -> Features:
        middle, blocks = task.depthwise, _line_blocks(task, config)
        vectors = ceil_div(middle.out_channels, target.lanes)
        cycles = blocks.total * vectors * line_cycles(middle, config["pixels"], target)
        multiplies, shape = middle.flops / 2, TileShape(config["pixels"], 1)
        for stage, conv in _dense_stages(task).items():
            shape, pixels = tile_shape(config[f"{stage}_tile"]), conv.axes[-1].output
            high, needed = ceil_div(pixels, shape.rows), ceil_div(conv.out_channels, target.lanes)
            wide = ceil_div(needed, shape.vectors)
            per_step = step_cycles(pixels / high, needed / wide, config["unroll"])
            finish = pixels * needed * (1.5 + activation_cost(conv.epilogue) / 2)
            lines = conv.batch * conv.axes[0].output
            cycles += lines * (high * wide * (conv.depth * per_step + 30) + finish)
            multiplies += lines * pixels * needed * target.lanes * conv.depth
        line_bytes = 4 * middle.sizes[1] * middle.in_channels
        ring = line_bytes * (middle.axes[0].reach + 1)
        weights = sum(operand.nbytes for operand in task.inputs if operand.constant)
        demand = Demand(
            cycles=cycles,
            multiplies=multiplies,
            items=blocks.parts,
            l2_bytes=blocks.total * (ring + weights) * spilled(ring + weights, target.l1_bytes),
            far_bytes=(task.nbytes - weights) * (0.5 if config["prefetch"] else 0.7),
            cold_bytes=weights * min(target.threads, blocks.parts),
            l1_footprint=ring,
            l2_footprint=ring + weights,
        )
        return demand.features(task.flops, target, shape, config["unroll"], config["prefetch"])


def _dense_stages(task: Separable) -> dict[str, Conv]:
    return {stage: conv for stage, conv in task.stages.items() if stage != "depthwise"}


def _line_blocks(task: Separable, config: Config) -> Split:
    return Split.at_most(task.depthwise.batch * task.depthwise.axes[0].output, config["lines"])


class _Nest:
    def __init__(self, k: CpuKernel, task: Separable, config: Config) -> None:
        self.k, self.task, self.config = k, task, config
        middle = task.depthwise
        self.rows, self.columns = middle.axes
        self.channels = middle.in_channels
        self.pitch = round_up(self.channels, k.target.lanes) if task.expand else self.channels
        self.writer = LineWriter(k, middle, config["pixels"], Inputs(self.pitch))
        if task.expand:
            self.reader = WindowReader(k, Windows(task.expand), k.operands["x"])
            self.ring = k.thread_scratch(self.rows.reach * self.columns.size * self.pitch)
            self.held = k.local("int64", self.rows.reach)
            """The input line in each place of the ring."""
            with k.loop(self.rows.reach) as place:
                k.store(self.held + place, -1)
        if task.project:
            self.filtered = k.thread_scratch(self.columns.output * self.channels)

    def _output(self, stage: str, y: Pointer, pitch: int) -> Output:
        given, epilogue = self.k.operands, self.task.stages[stage].epilogue
        bias, residual = given.get(f"{stage}.bias"), given.get(f"{stage}.residual")
        return Output(self.k, epilogue, pitch, y, bias, residual)

    def find_lines(self, line: Value) -> None:
        """Give the depthwise stage the input lines of an output line, expanding any new ones."""
        k, rows, floats = self.k, self.rows, self.columns.size * self.pitch
        image, row = unravel(line, (self.task.depthwise.batch, rows.output))
        self.writer.forget_lines()
        with k.loop(rows.kernel) as tap:
            source = tap * rows.dilation + row * rows.stride - rows.pad_before
            with k.when(within(k, source, rows.size)):
                source += image * rows.size
                if self.task.expand:
                    stored = self.ring + source % rows.reach * floats
                    self._expand(self.task.expand, source, stored)
                else:
                    stored = k.operands["x"] + source * floats
                self.writer.add_line(tap, stored)

    def _expand(self, conv: Conv, source: Value, stored: Pointer) -> None:
        k, held = self.k, self.held + source % self.rows.reach
        with k.when(k.load(held).ne(source)):
            k.store(held, source)
            output = self._output("expand", stored, self.pitch)
            floats = conv.axes[0].stride * conv.sizes[1] * conv.in_channels
            coming = None if conv.planar_input else k.operands["x"] + (source + 1) * floats
            self._multiply("expand", self.reader, source, output, coming, floats)

    def depthwise(self, line: Value) -> None:
        k = self.k
        if self.task.project:
            output = self._output("depthwise", self.filtered, self.channels)
        else:
            output = self._output("depthwise", k.operands["y"], self.channels)
            output = output.at(line * self.columns.output, 0)
        vectors = ceil_div(self.channels, k.target.lanes)
        self.writer.write(k.operands["depthwise.weight"], output, 0, vectors)

    def project(self, line: Value) -> None:
        k, conv, pixels = self.k, self.task.project, self.columns.output
        if conv is None:
            return
        windows = windows_of(Matmul(pixels, self.channels, conv.out_channels))
        output = self._output("project", k.operands["y"], conv.out_channels).at(line * pixels, 0)
        floats = pixels * conv.out_channels
        reader = WindowReader(k, windows, self.filtered)
        self._multiply("project", reader, 0, output, output.y + floats, floats)

    def _multiply(
        self,
        stage: str,
        reader: WindowReader,
        line: Index,
        output: Output,
        coming: Pointer | None,
        coming_floats: Size,
    ) -> None:
        """One line of a dense stage, while the memory that the next line needs is prefetched."""
        k, windows, lanes = self.k, reader.windows, self.k.target.lanes
        shape, conv = tile_shape(self.config[f"{stage}_tile"]), windows.conv
        pixels, width = conv.axes[-1].output, shape.vectors * lanes
        tiles, panels = Split.at_most(pixels, shape.rows), ceil_div(conv.out_channels, width)
        unroll = windows.run if windows.run < 4 else self.config["unroll"]
        with k.loop(panels) as panel, k.loop(tiles.parts) as number:
            first, ahead = tiles.begin(k, number), None
            if coming is not None and self.config["prefetch"]:
                steps = panels * max(typical(tiles.parts), 1) * conv.depth
                ahead = Lookahead(coming, ceil_div(typical(coming_floats), steps))
                ahead = ahead.moved((panel * tiles.parts + number) * conv.depth)
            corner = output.at(first, panel * width)
            weights = k.operands[f"{stage}.weight"] + panel * (conv.depth * width)
            for columns in panel_cases(k, panel, conv.out_channels, width):
                for rows in k.cases(tiles.size(k, number), tiles.sizes):
                    tile = Tile(k, rows, ceil_div(columns, lanes))
                    corner.start(tile, columns)
                    corners = reader.corners(line * pixels + first, rows, in_one_line=True)
                    with (
                        k.loop(len(windows.offsets)) as segment,
                        reader.segment(corners, segment) as runs,
                    ):
                        tile.multiply(
                            runs,
                            weights + segment * (windows.run * width),
                            windows.run,
                            left_step=windows.step,
                            right_step=width,
                            unroll=unroll,
                            ahead=ahead and ahead.moved(segment * windows.run),
                        )
                    corner.finish(tile, columns)
