"""Matmuls, batched matmuls and convolutions as one thing: a batch of matrix products."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tunecli.ops.conv import Conv
from tunecli.ops.matmul import BatchMatmul, Matmul
from tunecli.ops.task import Array
from tunecli.schedules.cuda.matvec.parts import streams
from tunecli.schedules.cuda.matvec.weights import padded_depth, weight_packers
from tunecli.schedules.cuda.output import Output
from tunecli.schedules.cuda.sources import OperandSource, Strided, Windows
from tunecli.schedules.template import Packer

ProductTask: TypeAlias = Matmul | BatchMatmul | Conv

# Rows of packed weights are a multiple of this, so they load as whole vectors in either dtype.
_WEIGHT_RUN = 8


@dataclass(frozen=True)
class Product:
    batch: int
    a: OperandSource
    b: OperandSource
    output: Output
    packers: Mapping[str, Packer]
    dtypes: tuple[str, str]
    rounds_a: bool = False
    """`a` is float32 in global memory."""

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.dtypes[1] == "int8" else "float32"


@dataclass(frozen=True)
class PackWeight:
    """To `[group, depth, padded columns]`. A convolution's depth is its taps, then its channels."""

    groups: int | None
    """None for a matmul."""

    def __call__(self, weight: Array) -> Array:
        if self.groups is None:
            matrices = weight[np.newaxis]
        else:
            columns = len(weight) // self.groups
            matrices = np.moveaxis(weight, 1, -1).reshape(self.groups, columns, -1).swapaxes(1, 2)
        padding = ((0, 0), (0, 0), (0, -matrices.shape[-1] % _WEIGHT_RUN))
        return np.ascontiguousarray(np.pad(matrices, padding))


@lru_cache(maxsize=256)
def product_of(task: ProductTask) -> Product:
    dtypes = (task.dtype, task.dtype)
    if isinstance(task, BatchMatmul):
        *a_batch, a_rows, a_depth = task.a_strides
        *b_batch, b_depth, b_columns = task.b_strides
        return Product(
            math.prod(task.batch),
            Strided(
                "a",
                task.m,
                task.k,
                a_rows,
                a_depth,
                task.batch,
                tuple(a_batch),
                a_rows != 1 or a_depth == 1,
            ),
            Strided(
                "b", task.n, task.k, b_columns, b_depth, task.batch, tuple(b_batch), b_columns != 1
            ),
            Output(task.m, task.n, task.n, task.epilogue, batch_stride=task.m * task.n),
            {},
            dtypes,
        )
    if isinstance(task, Matmul):
        x = Strided("x", task.m, task.k, task.k, 1, (), (), depth_contiguous=True)
        weight = _packed_weight(1, task.k, task.n)
        packers: dict[str, Packer] = {"weight": PackWeight(None)} if task.n % _WEIGHT_RUN else {}
        if streams(task):
            depth, packers = padded_depth(task), weight_packers(task)
            weight = Strided("weight", task.n, depth, depth, 1, (), (), depth_contiguous=True)
        return Product(1, x, weight, Output(task.m, task.n, task.n, task.epilogue), packers, dtypes)
    windows, columns = Windows(task), task.out_channels // task.groups
    return Product(
        task.groups,
        windows,
        _packed_weight(task.groups, task.depth, columns),
        Output(windows.edge, columns, task.out_channels, task.epilogue, columns, columns),
        {"weight": PackWeight(task.groups)},
        dtypes,
    )


def _packed_weight(groups: int, depth: int, columns: int) -> Strided:
    padded = columns + -columns % _WEIGHT_RUN
    return Strided(
        "weight", padded, depth, 1, padded, (groups,), (depth * padded,), depth_contiguous=False
    )
