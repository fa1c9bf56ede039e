"""A matrix-vector product at the speed of memory, and any matmul by weights in blocks."""

from collections.abc import Mapping

from tunecli.ir.gpu.kernel import GpuKernel
from tunecli.ir.gpu.mma import mma_for
from tunecli.ops.formats import BLOCK_FORMATS
from tunecli.ops.fused_matmul import FusedMatmul, Linear
from tunecli.ops.task import Task
from tunecli.schedules.cuda.matvec.inputs import input_dtype
from tunecli.schedules.cuda.matvec.nest import beyond_few_rows, emit_matvec
from tunecli.schedules.cuda.matvec.parts import FEW_ROWS, Parts, streams
from tunecli.schedules.cuda.matvec.plan import MatvecPlan, knobs_of
from tunecli.schedules.cuda.matvec.weights import weight_packers
from tunecli.schedules.template import Config, Features, Knobs, Packer, Template
from tunecli.sizes import typical
from tunecli.targets.target import CudaTarget


class Matvec(Template[Linear | FusedMatmul, CudaTarget]):
    """Weights go from global memory to registers, and are unpacked there.

    | Knob         | Meaning                                                                  |
    | rows         | Of a block's tile                                                        |
    | panels       | A warp's panels of 16 columns                                            |
    | warps_across | Warps side by side                                                       |
    | warps_deep   | Warps that share K, whose sums are added in shared memory                |
    | unroll       | Steps of 64 along K that a warp has in flight                            |
    | inline       | Each block prepares its own rows of `x`, which saves a launch            |
    """

    name = "cuda_matvec"
    target_kind = "cuda"
    precisions = ("float32", "float16", "bfloat16", *BLOCK_FORMATS)
    open_sizes = True

    def supports(self, task: Task, target: CudaTarget) -> bool:
        if not isinstance(task, Linear | FusedMatmul) or not streams(task):
            return False
        dtype = input_dtype(Parts.of(task).first)
        return dtype == "float32" or mma_for(dtype, dtype, target.capability) is not None

    def knobs(self, task: Linear | FusedMatmul, target: CudaTarget) -> Knobs:
        first = Parts.of(task).first
        return knobs_of(first, first.m)

    def rejects(self, task: Linear | FusedMatmul, config: Config, target: CudaTarget) -> str | None:
        return MatvecPlan(task, config, target).rejects()

    def features(self, task: Linear | FusedMatmul, config: Config, target: CudaTarget) -> Features:
        return MatvecPlan(task, config, target).features()

    def packers(
        self, task: Linear | FusedMatmul, config: Config, target: CudaTarget
    ) -> Mapping[str, Packer]:
        parts = Parts.of(task)
        return {
            prefix + name: packer
            for prefix, product in zip(parts.prefixes, parts.products, strict=True)
            for name, packer in weight_packers(product).items()
        }

    def emit(
        self, k: GpuKernel, task: Linear | FusedMatmul, config: Config, target: CudaTarget
    ) -> None:
        plan = MatvecPlan(task, config, target)
        if typical(plan.parts.first.m) <= FEW_ROWS:
            emit_matvec(k, plan)
            return
        with beyond_few_rows(k, task, target):
            emit_matvec(k, plan)
