"""Matmul and convolution in tf32, float16, bfloat16 and int8, between float32 or narrow tensors.

The product is the tensor cores' own. Only its two ends differ from a float16 model's.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import cast

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.mma import mma_for
from tunecli.ir.values import Pointer, Value
from tunecli.ops.conv import Conv
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import Narrow, NarrowConv, NarrowMatmul
from tunecli.ops.quantisation import TOPS
from tunecli.ops.task import Task
from tunecli.schedules.cuda import narrow_input
from tunecli.schedules.cuda.floats import load_floats, rounded
from tunecli.schedules.cuda.gemm import Ends, TensorGemm, emit_product
from tunecli.schedules.cuda.gemm_plan import GemmPlan
from tunecli.schedules.cuda.matvec.parts import streams
from tunecli.schedules.cuda.matvec.weights import STEP
from tunecli.schedules.cuda.narrow_input import NarrowInput
from tunecli.schedules.cuda.occupancy import LAUNCH_S
from tunecli.schedules.cuda.output import Finish
from tunecli.schedules.cuda.product import Product, ProductTask, product_of
from tunecli.schedules.cuda.sources import PackByColumns, Strided
from tunecli.schedules.cuda.staging import VECTOR_BYTES
from tunecli.schedules.indexing import round_up
from tunecli.schedules.narrow_epilogue import NarrowEpilogue
from tunecli.schedules.template import Config, Features, Knobs, Packer
from tunecli.targets.cuda.architectures import architecture
from tunecli.targets.target import CudaTarget


class NarrowGemm(TensorGemm):
    """One more knob, `rounds`: each block rounds its own tiles of `x`, which saves a launch."""

    name = "cuda_narrow_gemm"
    version = 2
    rescales = True
    precisions = ("tf32", "float16", "bfloat16", "int8")

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return (
            isinstance(task, NarrowMatmul | NarrowConv)
            and not (isinstance(task, Conv) and task.depthwise)
            and task.formats.mixed == 1
            and (not task.formats.rescaled or _rescales_only_floats(task))
            and mma_for(narrow_input.dtype(task), task.formats.weight, target.capability)
            is not None
        )

    def product(self, task: ProductTask) -> Product:
        return _product(cast(Narrow, task))

    def knobs(self, task: ProductTask, target: CudaTarget) -> Knobs:
        choices = (False, True) if narrow_input.only_rounds(cast(Narrow, task)) else (False,)
        return {**super().knobs(task, target), "rounds": choices}

    def migrate(self, config: Config) -> Config:
        return {**config, "rounds": False}

    def plan(self, task: ProductTask, config: Config, target: CudaTarget) -> GemmPlan:
        product = replace(self.product(task), rounds_a=config["rounds"])
        return GemmPlan(task, product, config, target, self.warp_tile)

    def features(self, task: ProductTask, config: Config, target: CudaTarget) -> Features:
        features = super().features(task, config, target)
        launches = 0 if config["rounds"] else narrow_input.launches(cast(Narrow, task))
        moved = launches * task.inputs[0].nbytes
        converting_s = launches * LAUNCH_S + moved / architecture(target).memory_bytes_per_s
        return replace(features, estimate_s=features.estimate_s + converting_s)

    def emit_tiles(
        self, k: GpuKernel, task: ProductTask, config: Config, target: CudaTarget
    ) -> None:
        plan = self.plan(task, config, target)
        partial = k.scratch(plan.partial_sums, plan.product.sum_dtype)
        source = NarrowInput(k.operands["x"])
        if not config["rounds"]:
            source = narrow_input.emit(k, cast(Narrow, task))
        finish = _finishing(k, cast(Narrow, task), source)
        emit_product(k, plan, partial, Ends(source.elements, source.padding, finish))


def _rescales_only_floats(task: Narrow) -> bool:
    """A tensor that is stored in a calibrated scale would need a second launch of its writer."""
    formats = task.formats
    is_convolution = isinstance(task, Conv) and formats.y not in TOPS
    return is_convolution and (formats.rescaled, formats.x) == (("x",), "float32")


@lru_cache(maxsize=256)
def _product(task: Narrow) -> Product:
    wide, (groups, _, channels) = task.wide, narrow_input.channels(task)
    if isinstance(wide, Matmul):
        product = product_of(replace(wide, k=channels))
    else:
        product = product_of(replace(wide, in_channels=groups * channels, planar_input=False))
    columns = product.output.columns
    depth = round_up(product.a.depth, STEP if streams(task) else VECTOR_BYTES)
    weight = Strided("weight", columns, depth, depth, 1, (groups,), (columns * depth,), True)
    pack = PackByColumns(depth, channels if isinstance(wide, Conv) else None)
    packers: dict[str, Packer] = {"weight": pack}
    if any(operand.name == "x_zero" for operand in task.inputs):
        packers["x_zero"] = narrow_input.with_padding
    dtypes = narrow_input.dtype(task), task.formats.weight
    return replace(product, b=weight, packers=packers, dtypes=dtypes)


def _finishing(k: GpuKernel, task: Narrow, source: NarrowInput) -> Finish:
    formats, operands = task.formats, k.operands

    def finish(accumulator: Value, row: Value, channel: Value, offset: Value) -> Value:
        lanes = accumulator.type.lanes

        def of_channels(first: Pointer) -> Value:
            return k.load(first + channel, lanes)

        def of_row(first: Pointer) -> Value:
            return k.load(first + row if formats.scaling == "rows" else first)

        if source.zero is not None:
            accumulator -= of_channels(operands["weight_sums"]) * of_row(source.zero)
        residual = None
        if "residual" in operands:
            residual = load_floats(k, operands["residual"] + offset, lanes)
        epilogue = NarrowEpilogue(k, task, operands, of_channels)
        row_scale = of_row(source.scale) if source.scale else None
        value = epilogue.scaled(accumulator, residual, row_scale)
        if source.lost:
            groups, group = narrow_input.channels(task)[0], channel // _product(task).output.columns
            reached = k.load(
                source.lost + (row * groups + group + 1), mask=k.load(source.lost).ne(0)
            )
            value = k.select(reached.ne(0), math.nan, value)
        return epilogue.levels(value) if formats.y in TOPS else rounded(k, value, formats.y)

    return finish
