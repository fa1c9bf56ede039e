"""An embedding's rows, read from the packed weights of a rotated matmul."""

from collections.abc import Mapping

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.mma import LANES_PER_LINE, LINES
from tunecli.ops.blockwise import RotatedGather
from tunecli.ops.formats import BLOCK_FORMATS
from tunecli.ops.task import Task
from tunecli.schedules.cuda.matvec.inputs import PIECE, hadamard
from tunecli.schedules.cuda.matvec.weights import (
    HALF,
    PANEL,
    RUN,
    STEP,
    BlockWeights,
    weight_packers,
)
from tunecli.schedules.indexing import ceil_div
from tunecli.schedules.template import Config, Knobs, Packer, Template
from tunecli.targets.target import CudaTarget

_THREADS = 128


class BlockwiseGather(Template[RotatedGather, CudaTarget]):
    """It packs as the matmul does, so a table that both read is stored once."""

    name = "cuda_blockwise_gather"
    target_kind = "cuda"
    precisions = BLOCK_FORMATS
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return isinstance(task, RotatedGather)

    def knobs(self, task: RotatedGather, target: CudaTarget) -> Knobs:
        return {}

    def packers(
        self, task: RotatedGather, config: Config, target: CudaTarget
    ) -> Mapping[str, Packer]:
        return weight_packers(task.matmul)

    def emit(self, k: GpuKernel, task: RotatedGather, config: Config, target: CudaTarget) -> None:
        matmul = task.matmul
        with k.launch(task.m, _THREADS, parts=ceil_div(matmul.depth, _THREADS * PIECE)) as at:
            given = k.cast(k.load(k.operands["ids"] + at.block), "int64")
            given = k.select(given < 0, given + task.n, given)
            column = k.cast(k.select(k.cast(given, "uint64") < task.n, given, 0), k.index.dtype)
            first = (at.part * _THREADS + at.thread) * PIECE
            # Spare threads repeat the last piece, because shuffles wait for every lane.
            depth = k.minimum(first, matmul.depth - PIECE)
            holder = column % LINES * LANES_PER_LINE + depth % HALF // RUN
            weights = BlockWeights(k, matmul, k.operands, holder)
            loaded, side = weights.load(column // PANEL, depth // STEP), column % PANEL // LINES
            words = [
                w for own in (0, 1) for half in (0, 1) for w in weights.codes(loaded, own, half)
            ]
            wanted = (side * 2 + depth % STEP // HALF) * 2 + depth % RUN // PIECE
            word = words[0]
            for number, other in enumerate(words[1:], 1):
                word = k.select(wanted.eq(number), other, word)
            levels = weights.levels([word], weights.zero_point(loaded, 0, 0))
            scale = k.select(side.eq(0), weights.scale(loaded, 0, 0), weights.scale(loaded, 1, 0))
            for place, value in enumerate(hadamard(k, levels, at.lane, matmul.block)):
                with k.when(first + place < task.k):
                    gain = k.load(k.operands["x_gain"] + (first + place))
                    y = k.operands["y"] + (at.block * task.k + first + place)
                    k.store(y, k.cast(value * scale * gain, task.dtype))
