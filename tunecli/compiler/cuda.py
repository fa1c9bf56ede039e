"""A task and its config become a GPU kernel."""

from collections.abc import Mapping

import msgspec

from tunecli.artifact.plan import Kernel
from tunecli.ops.task import Task
from tunecli.schedules.cuda.render import render_cuda
from tunecli.sizes import plain
from tunecli.targets.cuda.compile import compile_ptx
from tunecli.targets.target import CudaTarget


def build_kernel(
    task: Task, config: Mapping[str, object], target: CudaTarget, symbol: str
) -> tuple[Kernel, bytes]:
    source = render_cuda(task, config, target, symbol)
    launch = msgspec.json.decode(msgspec.json.encode(source.launches))
    kernel = Kernel(
        task.name, plain(task.flops), symbol, plain(source.launches.scratch_bytes), launch
    )
    return kernel, compile_ptx(source.text, target).encode()
