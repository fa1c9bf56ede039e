"""Turns a program's steps into calls: builds kernels, packs weights and places buffers."""

import math
from collections.abc import Iterator, Mapping

from tunecli.artifact.plan import (
    Address,
    Artifact,
    Call,
    Fallback,
    HostBuffer,
    Kernel,
    Plan,
    Stage,
    TaskChoice,
    aligned,
    numpy_type,
)
from tunecli.compiler.arena import plan_arena
from tunecli.compiler.index_limits import index_limits
from tunecli.compiler.parallel_build import ParallelBuild
from tunecli.compiler.weights import WeightPacker
from tunecli.errors import UnsupportedError
from tunecli.graph.program import FallbackStep, KernelStep, Program, Slot
from tunecli.ops.task import Task
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for, render_cpu
from tunecli.schedules.template import Config
from tunecli.targets.cpu.pool import pool_object
from tunecli.targets.target import CpuTarget, Target


def default_config(task: Task, target: Target) -> Config:
    defaults = space_for(task, target).defaults
    if not defaults:
        raise UnsupportedError(
            f"every config of {task.name} is rejected on this target; "
            "use another target, or add a template with --plugin"
        )
    return defaults[0]


class Planner:
    """Several sets of configs may be staged. They share one arena, and whatever else is equal."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program = program
        self._target = target
        self._weights = WeightPacker(program.constants)
        self._numbers: dict[tuple[Task, tuple[tuple[str, object], ...]], int] = {}
        self._kernels: list[Kernel] = []
        self._build = ParallelBuild(target) if isinstance(target, CpuTarget) else None
        self._gpu_code: list[bytes] = []
        self._sources: list[str] = []

        kernel_steps = [step for step in program.steps if isinstance(step, KernelStep)]
        touched = [[slot.buffer for slot in (*step.inputs, *step.outputs)] for step in kernel_steps]
        # The steps' fault flags lie side by side in the first one's buffer, to be checked at once.
        faults = [name for name, buffer in program.buffers.items() if buffer.kind == "fault"]
        self._faults = {name: Slot(faults[0], flag) for flag, name in enumerate(faults)}
        self._host = dict(self._host_buffers())
        sizes = {
            name: math.prod(buffer.shape) * numpy_type(buffer.dtype).itemsize
            for name, buffer in program.buffers.items()
            if buffer.kind == "temporary" and name not in self._host and buffer.shape is not None
        }
        # All kernels share the scratch at the arena's end, which therefore stays in cache.
        self._arena_offsets, self._scratch = plan_arena(sizes, touched)

    def __enter__(self) -> "Planner":
        return self

    def __exit__(self, *error: object) -> None:
        """Ends the child processes that compile. Calls of known kernels can still be staged."""
        if self._build is not None:
            self._build.close()

    @property
    def weight_bytes(self) -> int:
        return self._weights.packed.size

    def stages(self, configs: Mapping[Task, Config]) -> tuple[Stage, ...]:
        """The program with these configs, and with defaults for the other tasks."""
        stages: list[tuple[list[Call], list[Fallback]]] = []
        for step in self._program.steps:
            if not stages or (isinstance(step, KernelStep) and stages[-1][1]):
                stages.append(([], []))
            if isinstance(step, KernelStep):
                config = configs.get(step.task) or default_config(step.task, self._target)
                stages[-1][0].append(self.call(step, config))
            else:
                fallback = Fallback(
                    step.model, step.inputs, step.outputs, step.label, step.op_types
                )
                stages[-1][1].append(fallback)
        return tuple(Stage(tuple(calls), tuple(fallbacks)) for calls, fallbacks in stages)

    def call(self, step: KernelStep, config: Config) -> Call:
        packers = packers_for(step.task, config, self._target)
        inputs = tuple(
            Address("weights", self._weights.place(slot.buffer, packers[one.name], one.shape))
            if one.name in packers
            else self._address(slot)
            for one, slot in zip(step.task.inputs, step.inputs, strict=True)
        )
        outputs = tuple(self._address(slot) for slot in step.outputs)
        kernel = self.kernel(step.task, config)
        return Call(kernel, inputs, outputs, self._scratch, step.label, step.op_types)

    def kernel(self, task: Task, config: Config) -> int:
        """The kernel's number. A new one may still be compiling when this returns."""
        key = (task, tuple(sorted(config.items())))
        if key not in self._numbers:
            symbol = f"tunecli_kernel_{len(self._kernels)}"
            if isinstance(self._target, CpuTarget):
                assert self._build is not None
                source = render_cpu(task, config, self._target, symbol)
                kernel = Kernel(task.name, int(task.flops), symbol, int(source.scratch_bytes))
                self._build.add(source.text)
                self._sources.append(source.text)
            else:
                from tunecli.compiler.cuda import build_kernel

                kernel, code = build_kernel(task, config, self._target, symbol)
                self._gpu_code.append(code)
            self._numbers[key] = len(self._kernels)
            self._kernels.append(kernel)
        return self._numbers[key]

    def code(self) -> tuple[bytes, ...]:
        """Waits for every kernel so far to be compiled."""
        return tuple(self._gpu_code) if self._build is None else self._build.objects()

    def artifact(self, stages: tuple[Stage, ...], tasks: tuple[TaskChoice, ...] = ()) -> Artifact:
        """It can run any stages that have been made so far."""
        program, target = self._program, self._target
        scratch_bytes = max((kernel.scratch_bytes for kernel in self._kernels), default=0)
        plan = Plan(
            kernels=tuple(self._kernels),
            stages=stages,
            buffers=self._host,
            inputs=program.inputs,
            outputs=dict(program.outputs),
            arena_bytes=self._scratch + aligned(scratch_bytes),
            tasks=tasks,
            index_limits=index_limits(program),
        )
        runtime = pool_object(target) if isinstance(target, CpuTarget) else b""
        code, sources = self.code(), tuple(self._sources)
        return Artifact(target, plan, code, runtime, self._weights.packed, sources)

    def _host_buffers(self) -> Iterator[tuple[str, HostBuffer]]:
        program = self._program
        names = {*program.inputs, *program.outputs.values()}
        names.update(slot.buffer for slot in self._faults.values())
        for step in program.steps:
            if isinstance(step, FallbackStep):
                names.update(step.inputs, step.outputs)
        for name, buffer in program.buffers.items():
            if buffer.kind == "fault" and name in names:
                yield name, HostBuffer("fault", (len(self._faults),), buffer.dtype)
            elif name in names:
                offset = self._weights.place(name) if buffer.kind == "constant" else 0
                shape = None if buffer.shape is None else tuple(map(int, buffer.shape))
                yield name, HostBuffer(buffer.kind, shape, buffer.dtype, offset)

    def _address(self, slot: Slot) -> Address:
        slot = self._faults.get(slot.buffer, slot)
        buffer = self._program.buffers[slot.buffer]
        offset = int(slot.offset) * numpy_type(buffer.dtype).itemsize
        if buffer.kind == "constant":
            return Address("weights", self._weights.place(slot.buffer) + offset)
        if slot.buffer in self._host:
            return Address("host", offset, slot.buffer)
        return Address("arena", self._arena_offsets[slot.buffer] + offset)
