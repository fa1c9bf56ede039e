"""Turns a program's steps into calls: builds kernels, packs weights and places buffers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import msgspec

from tunecli.artifact.plan import (
    Arena,
    Artifact,
    Block,
    Fallback,
    HostBuffer,
    NativeStage,
    Plan,
    TaskChoice,
)
from tunecli.artifact.steps import Address, Call, Check, If, Loop, SetSize, Step
from tunecli.compiler.arena import buffer_uses, plan_arena, plan_open_arenas
from tunecli.compiler.cache_plan import cache_plan
from tunecli.compiler.index_limits import index_limits
from tunecli.compiler.kernels import KernelBuilder, KernelCache
from tunecli.compiler.ranges import Ranges, Variant
from tunecli.compiler.weights import WeightPacker
from tunecli.errors import UnsupportedError
from tunecli.graph import program as lowered
from tunecli.graph.program import FallbackStep, KernelStep, Program, Slot
from tunecli.ops.task import Shape, Task, numpy_type
from tunecli.schedules.backend import backend_for
from tunecli.schedules.registry import space_for
from tunecli.schedules.render import packers_for
from tunecli.schedules.template import Config
from tunecli.sizes import Size, Symbolic, plain, symbols_in
from tunecli.targets.target import Target

Configs: TypeAlias = Mapping[Task, Config | Ranges]


def default_config(task: Task, target: Target) -> Config:
    defaults = space_for(task, target).defaults
    if not defaults:
        raise UnsupportedError(
            f"every config of {task.name} is rejected on this target; "
            "use another target, or add a template with --plugin"
        )
    return defaults[0]


class Planner:
    """Several sets of configs may be staged. They share the arenas, and whatever else is equal."""

    def __init__(self, program: Program, target: Target, built: KernelCache | None = None) -> None:
        self._program = program
        self._target = target
        self._weights = WeightPacker(program.constants)
        self._builder = KernelBuilder(target, built)
        # The steps' fault flags lie side by side in the first one's buffer, to be checked at once.
        faults = [name for name, buffer in program.buffers.items() if buffer.kind == "fault"]
        self._faults = {name: Slot(faults[0], flag) for flag, name in enumerate(faults)}
        self._host = dict(self._host_buffers())
        self._results = self._late_host_buffers()
        self._fixed_offsets, self._arenas = self._plan_arenas()

    def __enter__(self) -> "Planner":
        return self

    def __exit__(self, *error: object) -> None:
        """Ends the child processes that compile. Calls of known kernels can still be staged."""
        self._builder.close()

    @property
    def weight_bytes(self) -> int:
        return self._weights.packed.size

    def stages(self, configs: Configs) -> tuple[NativeStage, ...]:
        """The program with these configs, and with defaults for the other tasks."""
        parts: list[tuple[list[lowered.Step], list[FallbackStep]]] = [([], [])]
        for step in self._program.steps:
            if isinstance(step, FallbackStep):
                parts[-1][1].append(step)
                continue
            if parts[-1][1]:
                parts.append(([], []))
            parts[-1][0].append(step)
        stages = []
        for number, (steps, others) in enumerate(parts, 1):
            needed = {name for step in others for name in step.inputs}
            needed.update(self._program.outputs.values() if number == len(parts) else ())
            results = tuple(name for name in self._results if name in needed)
            fallbacks = tuple(
                Fallback(one.model, one.inputs, one.outputs, one.label, one.op_types)
                for one in others
            )
            stages.append(NativeStage(self._steps(steps, configs), fallbacks, results))
        return tuple(stages)

    def call(self, step: KernelStep, config: Config | Ranges) -> Call:
        if not isinstance(config, Ranges):
            config = Ranges(0, (Variant(0, step.task, config),))
        *smaller, last = config.variants
        packers = packers_for(last.task, last.config, self._target)
        inputs = tuple(
            Address("weights", 0, self._weights.place(slot.buffer, packers[one.name], one.shape))
            if one.name in packers
            else self._address(slot)
            for one, slot in zip(step.task.inputs, step.inputs, strict=True)
        )
        return Call(
            self.kernel(last.task, last.config),
            inputs,
            tuple(self._address(slot) for slot in step.outputs),
            plain(config.size),
            tuple((int(one.most), self.kernel(one.task, one.config)) for one in smaller),
            label=step.label,
            op_types=step.op_types,
        )

    def kernel(self, task: Task, config: Config) -> int:
        """The kernel's number. A new one may still be compiling when this returns."""
        return self._builder.add(task, config)

    def code(self) -> tuple[bytes, ...]:
        """Waits for every kernel so far to be compiled."""
        return self._builder.code()

    def artifact(
        self, stages: tuple[NativeStage, ...], tasks: tuple[TaskChoice, ...] = ()
    ) -> Artifact:
        """It can run any stages that have been made so far."""
        program, target, built = self._program, self._target, self._builder.kernels
        plan = Plan(
            kernels=tuple(one.kernel for one in built),
            stages=stages,
            buffers=self._host,
            inputs=program.inputs,
            outputs=dict(program.outputs),
            arenas=self._arenas,
            tasks=tasks,
            index_limits=index_limits(program),
            conditions=program.conditions,
            description=msgspec.json.decode(msgspec.json.encode(program.description)),
            cache=cache_plan(program),
        )
        runtime = backend_for(target).runtime()
        weights, sections = self._weights.packed, dict(self._weights.sections)
        sources = tuple(one.source for one in built)
        return Artifact(target, plan, self.code(), runtime, weights, sections, sources)

    def _steps(self, steps: Sequence[lowered.Step], configs: Configs) -> tuple[Step, ...]:
        return tuple(self._step(step, configs) for step in steps)

    def _step(self, step: lowered.Step, configs: Configs) -> Step:
        if isinstance(step, KernelStep):
            config = configs.get(step.task) or default_config(step.task, self._target)
            return self.call(step, config)
        label, kinds = step.label, step.op_types
        match step:
            case lowered.SizeStep(symbol, Slot() as source):
                return SetSize(symbol, self._address(source), label=label, op_types=kinds)
            case lowered.SizeStep(symbol, size) if not isinstance(size, Slot):
                return SetSize(symbol, None, plain(size), label=label, op_types=kinds)
            case lowered.CheckStep(condition):
                return Check(condition, label=label, op_types=kinds)
            case lowered.IfStep(flag, then, otherwise):
                branches = self._steps(then, configs), self._steps(otherwise, configs)
                if isinstance(flag, Slot):
                    return If(self._address(flag), *branches, label=label, op_types=kinds)
                return If(None, *branches, plain(flag), label=label, op_types=kinds)
            case lowered.LoopStep(counter, trips, flag, body):
                place, inner = self._address(flag) if flag else None, self._steps(body, configs)
                return Loop(counter, plain(trips), place, inner, label=label, op_types=kinds)
        raise TypeError(f"the fallback {label!r} is inside a branch or a loop")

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
                section = self._weights.place(name) if buffer.kind == "constant" else ""
                shape = None if buffer.shape is None else tuple(map(plain, buffer.shape))
                yield name, HostBuffer(buffer.kind, shape, buffer.dtype, section)

    def _late_host_buffers(self) -> list[str]:
        """Those that cannot be made before their stage, since its steps work their shapes out."""
        steps = list(self._program.all_steps())
        symbols = {step.symbol.name for step in steps if isinstance(step, lowered.SizeStep)}
        symbols.update(step.counter.name for step in steps if isinstance(step, lowered.LoopStep))
        made = {name for step in steps if isinstance(step, FallbackStep) for name in step.outputs}
        return [
            name
            for name, buffer in self._host.items()
            if name not in made and any(one.name in symbols for one in symbols_in(buffer.shape))
        ]

    def _plan_arenas(self) -> tuple[dict[str, int], tuple[Arena, ...]]:
        """Buffers of fixed size lie at fixed offsets in the first arena's one block."""
        program = self._program

        @cache
        def nbytes(shape: Shape, dtype: str) -> Size:
            return plain(math.prod(shape) * numpy_type(dtype).itemsize)

        sizes = {
            name: nbytes(buffer.shape, buffer.dtype)
            for name, buffer in program.buffers.items()
            if buffer.shape is not None
            and (name in self._results or (buffer.kind == "temporary" and name not in self._host))
        }
        uses = buffer_uses(program.steps, self._results)
        opened = {
            name: size
            for name, size in sizes.items()
            if isinstance(size, Symbolic) or name in self._results
        }
        fixed = {name: size for name, size in sizes.items() if name not in opened}
        offsets, total = plan_arena(fixed, uses)
        given = {one.name for one in symbols_in([self._host[one].shape for one in program.inputs])}
        return offsets, (Arena((Block("", total),)), *plan_open_arenas(opened, uses, given))

    def _address(self, slot: Slot) -> Address:
        slot = self._faults.get(slot.buffer, slot)
        name, buffer = slot.buffer, self._program.buffers[slot.buffer]
        offset = plain(slot.offset) * numpy_type(buffer.dtype).itemsize
        if buffer.kind == "constant":
            return Address("weights", offset, self._weights.place(name))
        if name in self._fixed_offsets:
            return Address("arena", self._fixed_offsets[name] + offset)
        on_host = name in self._host and name not in self._results
        return Address("host" if on_host else "arena", offset, name)
