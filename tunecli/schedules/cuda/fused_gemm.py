"""A fused matmul by floats, whose larger calls run its parts one after another as tiled GEMMs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ops.fused_matmul import FusedMatmul
from tunecli.ops.narrow import Narrow
from tunecli.ops.task import Task
from tunecli.schedules.cuda.gemm import Gemm, TensorGemm
from tunecli.schedules.cuda.generic import GenericTemplate
from tunecli.schedules.cuda.matvec.nest import beyond_few_rows
from tunecli.schedules.cuda.matvec.parts import Parts
from tunecli.schedules.cuda.matvec.template import Matvec
from tunecli.schedules.cuda.narrow import NarrowGemm
from tunecli.schedules.cuda.occupancy import LAUNCH_S
from tunecli.schedules.space import Space
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template, can_compute
from tunecli.targets.target import CudaTarget


class FusedGemm(Template[FusedMatmul, CudaTarget]):
    """The knobs are those of the products' own GEMM. The norm runs its default."""

    name = "cuda_fused_gemm"
    target_kind = "cuda"
    precisions = ("float32", "float16", "bfloat16")
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        return (
            isinstance(task, FusedMatmul)
            and Matvec().supports(task, target)
            and all(can_compute(_gemm(task), product, target) for product in task.products)
        )

    def knobs(self, task: FusedMatmul, target: CudaTarget) -> Knobs:
        return _gemm(task).knobs(task.products[-1], target)

    def rejects(self, task: FusedMatmul, config: Config, target: CudaTarget) -> str | None:
        return _gemm(task).rejects(task.products[-1], config, target)

    def features(self, task: FusedMatmul, config: Config, target: CudaTarget) -> Features:
        features = _gemm(task).features(task.products[-1], config, target)
        norm_s = 2 * LAUNCH_S if task.norm else 0.0
        return replace(features, estimate_s=len(task.products) * features.estimate_s + norm_s)

    def packers(
        self, task: FusedMatmul, config: Config, target: CudaTarget
    ) -> Mapping[str, Packer]:
        return Matvec().packers(task, config, target)

    def emit(self, k: GpuKernel, task: FusedMatmul, config: Config, target: CudaTarget) -> None:
        parts, generic = Parts.of(task), GenericTemplate()
        with beyond_few_rows(k, task, target):
            given = k.named({"x": "x"})
            if norm := task.norm:
                given = {"x": k.scratch(norm.size, norm.dtype)}
                with k.with_operands({**k.named(parts.norm_names), "y": given["x"]}):
                    generic.emit(k, norm, Space(norm, target, [generic]).defaults[0], target)
            for number, product in enumerate(task.products):
                (result,), is_last = product.outputs, number == len(task.products) - 1
                y = k.operands["y"] if is_last else k.scratch(result.size, result.dtype)
                with k.with_operands({**k.named(parts.names(number)), **given, "y": y}):
                    _gemm(task).emit_tiles(k, product, config, target)
                given["residual"] = y


def _gemm(task: FusedMatmul) -> Gemm:
    if isinstance(cast(Task, task.products[0]), Narrow):
        return NarrowGemm()
    return TensorGemm() if task.dtype == "float16" else Gemm()
