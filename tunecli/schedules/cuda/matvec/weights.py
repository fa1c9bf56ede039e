"""Weights as a warp streams them: how they are packed, and a lane's share of one step.

A step is `STEP` along K of a panel of `PANEL` columns, in two halves. Lane `4 * line + quarter`
has the columns `line` and `line + 8`, which are its two sides. Of each half it has the `quarter`th
run of eight values. That is how `mma.sync` takes its first operand, so no lane passes anything on.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.launch import WARP
from tunecli.ir.gpu.mma import LANES_PER_LINE, LINES
from tunecli.ir.types import Type
from tunecli.ir.values import Pointer, Value
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.fused_matmul import Linear
from tunecli.ops.task import Array
from tunecli.schedules.cpu.blockwise.weights import CodePanels, as_bytes
from tunecli.schedules.cuda.floats import as_floats, as_stored
from tunecli.schedules.cuda.sources import PackByColumns
from tunecli.schedules.indexing import ceil_div, round_up
from tunecli.schedules.template import Packer

PANEL = 2 * LINES
RUN = 8
HALF = LANES_PER_LINE * RUN
STEP = 2 * HALF
_VECTOR_WORDS = 4
_WHOLE_BITS = 23
"""A float32 of this exponent has steps of one."""

Loaded: TypeAlias = list[Value]
"""A lane's share of a step, just as it lies in memory."""


def padded_depth(task: Linear) -> int:
    return round_up(task.k, max(STEP, task.block) if isinstance(task, BlockwiseMatmul) else STEP)


def weight_packers(task: Linear) -> dict[str, Packer]:
    depth = padded_depth(task)
    if not isinstance(task, BlockwiseMatmul):
        return {"weight": PackByColumns(depth)}
    tables = ("scales",) if task.zero_points == "none" else ("scales", "zero_points")
    pairs = TablePairs(depth // task.block)
    return {"weight": CodeSteps(task.bits, depth), **dict.fromkeys(tables, pairs)}


def step_registers(task: Linear) -> int:
    """What a lane's share of one step takes."""
    if not isinstance(task, BlockwiseMatmul):
        return RUN * Type(task.inputs[1].dtype).itemsize
    return task.bits + (2 if task.zero_points == "none" else 4) * (2 if task.block < STEP else 1)


@dataclass(frozen=True)
class CodeSteps:
    """To `[panel, step, group, lane, word]`, where a group is up to four of a lane's words."""

    bits: int
    depth: int

    def __call__(self, codes: Array) -> Array:
        padded = np.pad(codes, ((0, self.depth - len(codes)), (0, -codes.shape[1] % PANEL)))
        cut = padded.reshape(self.depth // STEP, 2, LANES_PER_LINE, RUN, -1, 2, LINES)
        # As a matrix whose columns are lanes, each with its side, half and place in the run.
        by_lane = cut.transpose(5, 1, 3, 4, 0, 6, 2).reshape(4 * RUN, -1)
        words = CodePanels(WARP, self.bits, 4 * RUN)(by_lane)
        groups = (words[:, at : at + _VECTOR_WORDS] for at in range(0, self.bits, _VECTOR_WORDS))
        return np.hstack([group.swapaxes(1, 2).reshape(len(words), -1) for group in groups])


@dataclass(frozen=True)
class TablePairs:
    """Scales or zero points to `[panel, block, line, side]`."""

    blocks: int

    def __call__(self, table: Array) -> Array:
        padded = np.pad(table, ((0, self.blocks - len(table)), (0, -table.shape[1] % PANEL)))
        return np.ascontiguousarray(padded.reshape(self.blocks, -1, 2, LINES).transpose(1, 0, 3, 2))


class DenseWeights:
    """Floats, as `[column, depth]`."""

    def __init__(
        self, k: GpuKernel, task: Linear, operands: Mapping[str, Pointer], lane: Value
    ) -> None:
        self.k, self._task, self._weight, self._lane = k, task, operands["weight"], lane

    def load(self, panel: Value, step: Value) -> Loaded:
        k, task, loaded = self.k, self._task, []
        words = RUN * Type(self._weight.dtype).itemsize // 4
        first = self._weight + (step * STEP + self._lane % LANES_PER_LINE * RUN)
        for side in range(2):
            column = panel * PANEL + self._lane // LANES_PER_LINE + side * LINES
            start = first + k.minimum(column, task.n - 1) * padded_depth(task)
            loaded += [k.load((start + half * HALF).as_dtype("int32"), words) for half in range(2)]
        return loaded

    def words(self, loaded: Loaded, side: int, half: int) -> list[Value]:
        """A run, as the tensor cores take it."""
        return self.k.lanes(loaded[2 * side + half])

    def floats(self, loaded: Loaded, side: int, half: int) -> list[Value]:
        """A run of float32 weights."""
        return self.k.lanes(self.k.bitcast(loaded[2 * side + half], "float32"))


class BlockWeights:
    """Codes, which are followed in `Loaded` by their scales and then by any zero points."""

    def __init__(
        self, k: GpuKernel, task: BlockwiseMatmul, operands: Mapping[str, Pointer], lane: Value
    ) -> None:
        self.k, self.task, self._operands, self._lane = k, task, operands, lane
        self._groups = ceil_div(task.bits, _VECTOR_WORDS)
        self._halves = 2 if task.block < STEP else 1
        """The blocks that a lane meets in one step."""

    def load(self, panel: Value, step: Value) -> Loaded:
        k, task, lane, depth = self.k, self.task, self._lane, padded_depth(self.task)
        first = self._operands["weight"].as_dtype("uint32")
        first += (panel * (depth // STEP) + step) * (WARP * task.bits)
        loaded = []
        for word in range(0, task.bits, _VECTOR_WORDS):
            count = min(task.bits - word, _VECTOR_WORDS)
            loaded.append(k.load(first + (lane * count + word * WARP), count))
        for name in ("scales",) if task.zero_points == "none" else ("scales", "zero_points"):
            table = as_stored(self._operands[name])
            for half in range(self._halves):
                place = step * STEP + lane % LANES_PER_LINE * RUN + half * HALF
                block = panel * (depth // task.block) + place // task.block
                loaded.append(k.load(table + (block * PANEL + lane // LANES_PER_LINE * 2), 2))
        return loaded

    def codes(self, loaded: Loaded, side: int, half: int) -> list[Value]:
        """A run, as two words of unsigned bytes."""
        packed = ([word] for group in loaded[: self._groups] for word in self.k.lanes(group))
        start = 2 * (2 * side + half)
        return [word for (word,) in as_bytes(packed, self.task.bits)][start : start + 2]

    def words(self, loaded: Loaded, side: int, half: int) -> list[Value]:
        """A run as int8 values: each code less the middle one, times `word_unit`."""
        shift, codes = 8 - self.task.bits, self.codes(loaded, side, half)
        return [self.k.cast((word << shift) ^ 0x80808080, "int32") for word in codes]

    @property
    def word_unit(self) -> int:
        return 1 << (8 - self.task.bits)

    def floats(self, loaded: Loaded, side: int, half: int) -> list[Value]:
        """A run's codes less their zero point."""
        return self.levels(self.codes(loaded, side, half), self.zero_point(loaded, side, half))

    def levels(self, codes: list[Value], zero_point: Value) -> list[Value]:
        """Conversions are slow, so a byte is given the exponent at which its step is one."""
        k, levels = self.k, []
        for pair in (word >> shift for word in codes for shift in (0, 16)):
            for shift in (0, 8):
                exponent = _WHOLE_BITS - shift
                raised = k.bitcast((pair & (0xFF << shift)) | ((127 + exponent) << 23), "float32")
                if self.task.zero_points == "float32":
                    levels.append(raised - 2.0**exponent - zero_point)
                else:
                    levels.append(raised - (zero_point + 2.0**exponent))
        return levels

    def scale(self, loaded: Loaded, side: int, half: int) -> Value:
        stored = self.k.extract(loaded[self._groups + half % self._halves], side)
        return as_floats(self.k, stored, self._operands["scales"].dtype)

    def zero_point(self, loaded: Loaded, side: int, half: int) -> Value:
        k = self.k
        if self.task.zero_points == "none":
            return k.constant(self.task.middle, Type("float32"))
        pair = loaded[self._groups + self._halves + half % self._halves]
        return k.cast(k.extract(pair, side), "float32")


Weights: TypeAlias = DenseWeights | BlockWeights


def weights_of(k: GpuKernel, task: Linear, operands: Mapping[str, Pointer], lane: Value) -> Weights:
    if isinstance(task, BlockwiseMatmul):
        return BlockWeights(k, task, operands, lane)
    return DenseWeights(k, task, operands, lane)
