"""A float32 program's layers, and the programs in which some of them have other formats."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

from tunecli.graph.lowering.fused_matmuls import join_matmuls, split_matmuls
from tunecli.graph.precision.cache import CACHE, cache_formats, cache_kernels, with_cache_format
from tunecli.graph.precision.calibration import Calibration, Observer, Probe, Statistics
from tunecli.graph.precision.formats import narrow_task
from tunecli.graph.precision.recipes import recipes
from tunecli.graph.precision.steps import Constants, operands_of, stages_of, with_task
from tunecli.graph.precision.storage import keep_narrow
from tunecli.graph.precision.tables import Lookup, is_tied, tables_of
from tunecli.graph.precision.weights import narrow_constants, rotated_constants
from tunecli.graph.program import Buffer, IfStep, KernelStep, Program, Slot, Step, with_kernels
from tunecli.graph.semantics.tensors import all_finite, release
from tunecli.ops.blockwise import Bits, RotatedMatmul
from tunecli.ops.conv import Conv
from tunecli.ops.formats import BLOCK_FORMATS, FORMATS, LAYER_FORMATS
from tunecli.ops.generic import Generic
from tunecli.ops.matmul import Matmul
from tunecli.ops.narrow import NarrowConv, NarrowMatmul
from tunecli.ops.task import Array, Task
from tunecli.schedules.registry import has_template
from tunecli.sizes import bounds, symbols_in
from tunecli.targets.target import Target

SWITCHES = "tunecli.switches"
_UNCALIBRATED: Calibration = MappingProxyType({})
_LARGE_TABLE = 0.05
"""Of the model's weights. A smaller table, such as that of the positions, stays as it is."""


class Layers:
    """A layer is a matmul, convolution, separable block or attention, wherever it stands.

    It is named after its node. A decoder's whole cache is one more, `CACHE`, which has no step of
    its own. Weights are rounded once, however many programs use them.
    """

    def __init__(self, program: Program, target: Target, *, deferred: bool = False) -> None:
        """If `deferred`, weights in blocks are instead rounded each time that they are packed."""
        self._deferred = deferred
        program = split_matmuls(program)
        self._program, self._target = program, target
        self._constants = Constants(program.constants)
        self._buffers = dict(program.buffers)
        self._stages: dict[str, list[KernelStep]] = {}
        self._narrowed: dict[tuple[str, int, str, Statistics | None], KernelStep] = {}
        self._finite: dict[str, bool] = {}
        self._own_tables: dict[tuple[str, int], dict[str, Slot]] = {}
        self.steps: dict[str, int] = {}
        """Each layer's position among the program's kernels."""
        self.formats: dict[str, tuple[str, ...]] = {}
        """Those that the target has kernels for, whether or not they are faster."""
        labels: Counter[str] = Counter()
        self._kernels = program.kernels()
        outermost = {id(step) for step in program.steps}
        self._nested = {at for at, step in enumerate(self._kernels) if id(step) not in outermost}
        # Layers of one label are numbered, the nested ones last, and logs store the numbers.
        for position in sorted(range(len(self._kernels)), key=self._nested.__contains__):
            step = self._kernels[position]
            stages, buffers = stages_of(step)
            products = stages[-1:] if step.unjoined else stages
            formats = tuple(
                name
                for name in LAYER_FORMATS
                if all(self._takes(stage, name) for stage in products)
            )
            if formats:
                labels[step.label] += 1
                number = labels[step.label]
                name = f"{step.label}#{number}" if number > 1 else step.label
                self.steps[name], self.formats[name], self._stages[name] = position, formats, stages
                self._buffers |= {buffer.name: buffer for buffer in buffers}
        self.steps = dict(sorted(self.steps.items(), key=lambda pair: pair[1]))
        self.formats = {name: self.formats[name] for name in self.steps}
        self._cached = cache_kernels(program)
        if offered := cache_formats(program, target):
            self.formats[CACHE] = offered

    def task(self, name: str) -> Task:
        """In float32."""
        return self._kernels[self._cached[0] if name == CACHE else self.steps[name]].task

    @cached_property
    def parameters(self) -> int:
        """The elements of the model's constants. A tied table counts once."""
        constants = self._program.constants
        return sum(array.size for name, array in constants.items() if name not in self._tied)

    def program(
        self,
        chosen: Mapping[str, str],
        calibration: Calibration = _UNCALIBRATED,
        *,
        labelled: bool = False,
    ) -> Program:
        """With these layers in these formats. Without statistics, scales are found at run time.

        If `labelled`, each layer's steps have its name as their label, so a profile goes by layer.
        """
        replaced = {
            self.steps[name]: self._layer(name, precision, calibration)
            for name, precision in chosen.items()
            if precision != "float32" and name != CACHE
        }
        replaced |= self._lookups(chosen, calibration)
        # What passes between layers that arrived quantised stays as the model has it.
        lowered = (step for steps in replaced.values() for step in steps)
        touched = {name for step in lowered for name in (*step.reads, *step.writes)}
        labels = (*self.steps.items(), *((CACHE, position) for position in self._cached))
        for name, position in labels if labelled else ():
            steps = replaced.get(position, (self._kernels[position],))
            replaced[position] = tuple(replace(step, label=name) for step in steps)
        program = keep_narrow(self._with_steps(replaced), self._constants, touched, self._target)
        program = self._constants.given_to(program, list(program.steps))
        if chosen.get(CACHE, "float32") != "float32":
            program = with_cache_format(program, chosen[CACHE])
        return program if labelled else join_matmuls(program, self._target)

    def switched(self, precision: str, calibration: Calibration) -> Program:
        """With one more input, `SWITCHES`: for each layer, whether it is to run in this format."""
        replaced = {}
        for place, (name, own) in enumerate(self.steps.items()):
            if precision in self.formats[name]:
                changed = {own: self._layer(name, precision, calibration)}
                changed |= self._lookups({name: precision}, calibration)
                for position, steps in changed.items():
                    switch = IfStep(Slot(SWITCHES, place), steps, (self._kernels[position],), name)
                    replaced[position] = (switch,)
        program = self._with_steps(replaced)
        switches = Buffer(SWITCHES, "input", (len(self.steps),), "bool")
        buffers, inputs = {**program.buffers, SWITCHES: switches}, (*program.inputs, SWITCHES)
        program = replace(program, buffers=buffers, inputs=inputs)
        return self._constants.given_to(program, list(program.steps))

    def observed(self) -> Program:
        """The float32 program with the layers' inputs among its outputs."""
        program = self._with_steps(
            {self.steps[name]: tuple(one) for name, one in self._stages.items()}
        )
        probed = {probe.array for probe in self._probes.values()}
        added = sorted(probed - {*program.inputs, *program.outputs})
        buffers = {**program.buffers}
        buffers |= {name: replace(buffers[name], kind="output") for name in added}
        return replace(
            program, buffers=buffers, outputs={**program.outputs, **{name: name for name in added}}
        )

    def observer(self, covariances: bool = False) -> Observer:
        """To be given each sample's outputs of `observed`."""
        return Observer(self._probes, covariances)

    @cached_property
    def _tables(self) -> dict[str, dict[int, Lookup]]:
        return tables_of(self._program)

    @cached_property
    def _matmuls(self) -> dict[str, Array]:
        """Each such layer's weight."""
        return {
            name: self._weight(stage)
            for name, (stage, *_) in self._stages.items()
            if isinstance(stage.task, Matmul)
        }

    @cached_property
    def _tied(self) -> dict[str, str]:
        """For each table that an output layer multiplies by, that layer."""
        return {
            table: name
            for table in self._tables
            for name, weight in self._matmuls.items()
            if is_tied(self._constants.arrays[table], weight)
        }

    def _lookups(
        self, chosen: Mapping[str, str], calibration: Calibration
    ) -> dict[int, tuple[KernelStep, ...]]:
        """A tied table is read from its layer's blocks. Any other is as wide as the widest matmul.

        Narrowing a table saves no time, so it follows only where block formats save memory.
        """
        formats = [FORMATS[chosen.get(name, "float32")] for name in self._matmuls]
        widest = max((row.bits for row in formats), default=32)
        in_blocks = any(row.kind == "blocks" for row in formats)
        replaced: dict[int, tuple[KernelStep, ...]] = {}
        for name, lookups in self._tables.items():
            table, tied = self._constants.arrays[name], self._tied.get(name, "")
            bits: Any = widest
            if chosen.get(tied) in BLOCK_FORMATS:
                constants = operands_of(self._layer(tied, chosen[tied], calibration)[0])
                bits = FORMATS[chosen[tied]].bits
            elif widest <= 8 and (tied or in_blocks) and self._is_embedding(table):
                constants = self._own_table(name, bits)
            else:
                continue
            for position, lookup in lookups.items():
                steps, rows = lookup.steps(table.shape, bits, constants)
                if constants and has_template(steps[0].task, self._target):
                    replaced[position], self._buffers[rows.name] = steps, rows
        return replaced

    def _is_embedding(self, table: Array) -> bool:
        """Whether it is large, with rows as wide as a layer's input, unlike a rotary table."""
        feeds = any(len(weight) == table.shape[1] for weight in self._matmuls.values())
        return feeds and table.size >= _LARGE_TABLE * self.parameters

    def _own_table(self, name: str, bits: Bits) -> dict[str, Slot]:
        """Empty for a table that is not finite."""
        if (name, bits) not in self._own_tables:
            table, arrays = self._constants.arrays[name], {}
            if self._is_finite(name):
                task = RotatedMatmul(1, table.shape[1], len(table), bits)
                arrays = self._made(task, partial(rotated_constants, task, table.T, None, None))
            self._own_tables[name, bits] = self._added(f"{name}.{bits}", arrays)
        return self._own_tables[name, bits]

    @cached_property
    def _tensors(self) -> dict[tuple[str, int], str]:
        """The name of each stage's input in a calibration: that of the first stage to read it."""
        names: dict[tuple[Slot, Probe], str] = {}
        return {
            (name, number): names.setdefault((stage.inputs[0], probe), f"{name}/{number}")
            for name, stages in self._stages.items()
            for number, stage in enumerate(stages)
            if (probe := self._probe(stage)) and self._can_observe(name, stage)
        }

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        stages = {
            tensor: self._stages[name][number] for (name, number), tensor in self._tensors.items()
        }
        return {tensor: probe for tensor, stage in stages.items() if (probe := self._probe(stage))}

    def _probe(self, stage: KernelStep) -> Probe | None:
        task, buffer = stage.task, self._buffers[stage.inputs[0].buffer]
        if not isinstance(task, Conv | Matmul) or buffer.kind == "constant":
            return None
        x, planar = task.inputs[0], isinstance(task, Conv) and task.planar_input
        if math.prod(buffer.shape or ()) != x.size or (planar and buffer.shape != x.shape):
            return None
        outputs = {own: name for name, own in self._program.outputs.items()}
        array, channels = outputs.get(buffer.name, buffer.name), x.shape[1 if planar else -1]
        return Probe(array, channels, planar, isinstance(task, Matmul))

    def _can_observe(self, name: str, stage: KernelStep) -> bool:
        """A nested layer's input needs a shape even after its loop, or where its branch is idle."""
        if self.steps[name] not in self._nested:
            return True
        shape, program = self._buffers[stage.inputs[0].buffer].shape or (), self._program
        given = symbols_in([program.buffers[own].shape for own in program.inputs])
        return {*symbols_in(shape)} <= {*given} and all(bounds(size)[0] >= 0 for size in shape)

    def _takes(self, stage: KernelStep, precision: str) -> bool:
        task = narrow_task(stage.task, precision, self._target, calibrated=True)
        if task is None or not has_template(task, self._target):
            return False
        weight = operands_of(stage).get("weight")
        return weight is None or self._is_finite(weight.buffer)

    def _is_finite(self, constant: str) -> bool:
        if constant not in self._finite:
            array = self._constants.arrays[constant]
            self._finite[constant] = all_finite(array)
            release(array)
        return self._finite[constant]

    def _weight(self, stage: KernelStep) -> Array:
        array = self._constants.arrays[operands_of(stage)["weight"].buffer]
        return array.reshape(stage.task.inputs[1].shape)

    def _with_steps(self, replaced: Mapping[int, Sequence[Step]]) -> Program:
        steps = with_kernels(self._program.steps, replaced)
        used = {*self._program.buffers, *(name for step in steps for name in step.writes)}
        buffers = {name: buffer for name, buffer in self._buffers.items() if name in used}
        return replace(self._program, steps=steps, buffers=buffers)

    def _layer(self, name: str, precision: str, calibration: Calibration) -> tuple[KernelStep, ...]:
        steps = []
        for number, stage in enumerate(self._stages[name]):
            seen = calibration.get(self._tensors.get((name, number), ""))
            key = name, number, precision, seen
            if key not in self._narrowed:
                self._narrowed[key] = self._narrow(stage, precision, seen)
            steps.append(self._narrowed[key])
        return tuple(steps)

    def _narrow(self, stage: KernelStep, precision: str, seen: Statistics | None) -> KernelStep:
        if isinstance(stage.task, Generic):
            return stage
        task = narrow_task(stage.task, precision, self._target, calibrated=seen is not None)
        assert task is not None
        arrays: dict[str, Any] = {}
        if isinstance(task, NarrowConv | NarrowMatmul | RotatedMatmul):
            slots, weight = operands_of(stage), self._weight(stage)
            bias = self._constants.arrays[slots["bias"].buffer] if "bias" in slots else None
            if isinstance(task, RotatedMatmul):
                tied = any(self._stages[name][0] is stage for name in self._tied.values())
                make = partial(rotated_constants, task, weight, bias, seen, looked_up=tied)
                arrays = self._made(task, make)
            else:
                arrays = narrow_constants(task, weight, bias, seen)
                release(weight)
        return with_task(stage, task, self._added(f"{precision}.{len(self._narrowed)}", arrays))

    def _made(self, task: Task, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        return recipes(task.inputs, make) if self._deferred else make()

    def _added(self, prefix: str, arrays: Mapping[str, Array]) -> dict[str, Slot]:
        return {
            name: self._constants.add(f"{prefix}.{name}", array) for name, array in arrays.items()
        }
