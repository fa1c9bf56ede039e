"""Rounding a float32 matmul's weight to 4 or 8 bits, in blocks."""

from typing import Literal

import numpy as np

from tunecli.ops.blockwise import Block, BlockwiseMatmul
from tunecli.ops.matmul import Matmul
from tunecli.ops.task import Array

_BLOCK: Block = 32


def quantise_matmul(
    task: Matmul, weight: Array, bits: Literal[4, 8] = 4, rounds_input: bool = False
) -> tuple[BlockwiseMatmul, dict[str, Array]]:
    """The task with a finite weight rounded in blocks, and its new constant operands by name."""
    padded = np.pad(weight, ((0, -task.k % _BLOCK), (0, 0)))
    blocks, top = padded.reshape(-1, _BLOCK, task.n), (1 << bits) - 1
    # Each block's range takes in zero, which then has a code of its own.
    low, high = blocks.min(axis=1, initial=0), blocks.max(axis=1, initial=0)
    scales = np.maximum(high / top - low / top, np.finfo(np.float32).tiny)
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(blocks / scales[:, None]) + zeros[:, None], 0, top).astype(np.uint8)
    narrow = BlockwiseMatmul(
        task.m, task.k, task.n, bits, _BLOCK, "uint8", rounds_input, task.epilogue
    )
    return narrow, {
        "weight": codes.reshape(-1, task.n)[: task.k],
        "scales": scales,
        "zero_points": zeros.astype(np.uint8),
    }
