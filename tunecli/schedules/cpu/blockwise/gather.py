"""An embedding's rows, read from the packed weights of a rotated matmul."""

from collections.abc import Mapping

from tunecli.ir.half import from_bfloat16_bits
from tunecli.ir.types import Type
from tunecli.ops.blockwise import RotatedGather
from tunecli.ops.formats import BLOCK_FORMATS
from tunecli.ops.task import Task
from tunecli.schedules.cpu.blocks import Split, within
from tunecli.schedules.cpu.blockwise.inputs import PIECE, hadamard, piece_mask
from tunecli.schedules.cpu.blockwise.weights import (
    ROTATED_VECTORS,
    PackedWeights,
    as_bytes,
    weight_packers,
)
from tunecli.schedules.cpu.narrow_input import stored_as
from tunecli.schedules.template import Config, Knobs, Packer, Template
from tunecli.targets.cpu.kernel import CpuKernel
from tunecli.targets.target import CpuTarget

_ROWS_PER_ITEM = 4


class BlockwiseGather(Template[RotatedGather, CpuTarget]):
    """It packs as the matmul does, so a table that both read is stored once."""

    name = "blockwise_gather"
    precisions = BLOCK_FORMATS
    open_sizes = True

    def supports(self, task: Task, target: CpuTarget) -> bool:
        return isinstance(task, RotatedGather) and task.dtype == "float32"

    def knobs(self, task: RotatedGather, target: CpuTarget) -> Knobs:
        return {}

    def packers(
        self, task: RotatedGather, config: Config, target: CpuTarget
    ) -> Mapping[str, Packer]:
        return weight_packers(task.matmul, ROTATED_VECTORS * target.lanes)

    def emit(self, k: CpuKernel, task: RotatedGather, config: Config, target: CpuTarget) -> None:
        matmul, items = task.matmul, Split.at_most(task.m, _ROWS_PER_ITEM)
        weights = PackedWeights(k, matmul, ROTATED_VECTORS, 0)
        width, words = weights.width, matmul.block * task.bits // 32
        codes = k.local("uint32", matmul.block // 4)
        with k.parallel(items.parts) as item, items.loop(k, item) as row:
            column = k.cast(k.load(k.operands["ids"] + row), "int64")
            column = k.select(column < 0, column + task.n, column)
            column = k.select(within(k, column, task.n), column, 0)
            panel, lane = column // width, column % width
            with k.loop(matmul.blocks) as block:
                packed = weights.codes(panel, block) + lane
                rows = ([k.load(packed + word * width)] for word in range(words))
                for step, (word,) in enumerate(as_bytes(rows, task.bits)):
                    k.store(codes + step, word)
                scales = stored_as(k.operands["scales"]) + (panel * matmul.blocks + block) * width
                scale = from_bfloat16_bits(k, k.load(scales + lane))
                places = range(0, matmul.block, PIECE)
                middle = k.constant(matmul.middle, Type("float32"))
                levels = [
                    k.cast(k.load(codes.as_dtype("uint8") + at, PIECE), "float32") - middle
                    for at in places
                ]
                for at, piece in zip(places, hadamard(k, levels), strict=True):
                    channel = block * matmul.block + at
                    mask = piece_mask(k, matmul, channel)
                    gain = k.load(k.operands["x_gain"] + channel, PIECE, mask)
                    k.store(k.operands["y"] + (row * task.k + channel), piece * scale * gain, mask)
