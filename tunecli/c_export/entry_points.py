"""The functions of a model's C export, written in the kernel IR so that no compiler is needed.

An instance is one allocation: its thread pool, the step table, the weights and the arena.
"""

from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate

import numpy as np

from tunecli.artifact.plan import Address, Artifact
from tunecli.ir.builder import Builder
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, INT32
from tunecli.ir.values import Pointer, Value
from tunecli.ops.task import Array
from tunecli.targets.cpu.pool_code import RUN, START, STOP, pool_bytes
from tunecli.targets.target import CpuTarget

_WORD = 8
_PAGE = 4096
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_CHECKSUM_CHUNK = 1 << 16


class Status(IntEnum):
    OK = 0
    NO_MEMORY = 1
    UNREADABLE_WEIGHTS = 2
    WRONG_WEIGHTS = 3
    BAD_INDEX = 4


@dataclass(frozen=True)
class _Layout:
    """Offsets in an instance, in bytes. The pool comes first."""

    steps: int
    arguments: int
    bases: int
    faults: int
    weights: int
    arena: int
    size: int


def weights_checksum(weights: Array) -> int:
    """The words' sum, each times an odd number for its place, so that a reordering shows."""
    words, total = weights.view(np.uint64), 0
    for start in range(0, len(words), _CHECKSUM_CHUNK):
        chunk = words[start : start + _CHECKSUM_CHUNK]
        places = np.arange(start, start + len(chunk), dtype=np.uint64)
        total += int((chunk * (2 * places + 1)).sum())
    return total % 2**64


def entry_points_module(artifact: Artifact, prefix: str) -> str:
    """`PREFIX_create`, `PREFIX_run` and `PREFIX_destroy`, for a CPU model without fallbacks."""
    driver, module = _EntryPoints(artifact), Module()
    for name, result, parameters, body in (
        ("create", "i32", "ptr %result, ptr %path, i32 %threads", driver.create),
        ("run", "i32", "ptr %model, ptr %inputs, ptr %outputs", driver.run),
        ("destroy", "void", "ptr %model", driver.destroy),
    ):
        k, symbol = Builder(), f"{prefix}_{name}"
        module.add(symbol, f"{result} @{symbol}({parameters}) nounwind", k, body(k))
    return module.text


class _EntryPoints:
    def __init__(self, artifact: Artifact) -> None:
        assert isinstance(artifact.target, CpuTarget)
        self._target, self._plan, self._weights = artifact.target, artifact.plan, artifact.weights
        plan = artifact.plan
        self._calls = [call for stage in plan.stages for call in stage.calls]
        self._addresses = [address for call in self._calls for address in call.arguments]
        faults = {name: one for name, one in plan.buffers.items() if one.kind == "fault"}
        self._flags = sum(one.shape[0] for one in faults.values() if one.shape)
        # Each argument is one of these bases plus an offset.
        self._inputs_at, self._outputs_at = 3, 3 + len(plan.inputs)
        self._base_of = {
            **dict.fromkeys(faults, 2),
            **{name: at for at, name in enumerate(plan.inputs, self._inputs_at)},
            **{name: at for at, name in enumerate(plan.outputs.values(), self._outputs_at)},
        }
        sizes = (
            pool_bytes(self._target.threads),
            2 * _WORD * len(self._calls),
            _WORD * len(self._addresses),
            _WORD * (self._outputs_at + len(plan.outputs)),
            4 * self._flags,
            self._weights.size,
            plan.arena_bytes,
        )
        self._layout = _Layout(*accumulate(-(-size // _PAGE) * _PAGE for size in sizes))

    def create(self, k: Builder) -> Value:
        layout, result = self._layout, Pointer(k, "int64", "%result")
        status = k.variable(int(Status.NO_MEMORY), INT32)
        huge = layout.size >= _HUGE_PAGE and "linux" in self._target.triple
        size, alignment = k.constant(layout.size), k.constant(_HUGE_PAGE if huge else _PAGE)
        with k.when(k.call("posix_memalign", INT32, result, alignment, size).eq(0)):
            model = k.load_pointer(result, "uint8")
            if huge:
                k.call("madvise", INT32, model, size, k.constant(_MADV_HUGEPAGE, INT32))
            status.set(self._read_weights(k, model + layout.weights))
            with k.when(status.get().ne(0)):
                k.call("free", None, model)
            with k.when(status.get().eq(0)):
                self._start(k, model)
        with k.when(status.get().ne(0)):
            k.store(result, 0)
        return status.get()

    def run(self, k: Builder) -> Value:
        layout, model = self._layout, Pointer(k, "uint8", "%model")
        bases, arguments = _words(model, layout.bases), _words(model, layout.arguments)
        for parameter, first, count in (
            ("%inputs", self._inputs_at, len(self._plan.inputs)),
            ("%outputs", self._outputs_at, len(self._plan.outputs)),
        ):
            with k.loop(count) as at:
                k.store(bases + first + at, k.load(Pointer(k, "int64", parameter) + at))
        regions = k.table([self._base(address) for address in self._addresses])
        offsets = k.table([address.offset for address in self._addresses])
        with k.loop(len(self._addresses)) as at:
            k.store(arguments + at, k.load(bases + k.load(regions + at)) + k.load(offsets + at))

        steps, untimed = k.constant(len(self._calls)), Pointer(k, "int64", "null")
        k.call(RUN, None, model, model + layout.steps, steps, k.constant(1), untimed)

        flags = (model + layout.faults).as_dtype("int32")
        status = k.variable(int(Status.OK), INT32)
        with k.loop(self._flags) as at, k.when(k.load(flags + at).ne(0)):
            status.set(int(Status.BAD_INDEX))
            k.store(flags + at, 0)
        return status.get()

    def destroy(self, k: Builder) -> None:
        model = Pointer(k, "uint8", "%model")
        with k.when(k.address(model).ne(0)):
            k.call(STOP, None, model)
            k.call("free", None, model)

    def _base(self, address: Address) -> int:
        if address.region == "host":
            return self._base_of[address.buffer]
        return int(address.region == "arena")

    def _read_weights(self, k: Builder, weights: Pointer) -> Value:
        status = k.variable(int(Status.UNREADABLE_WEIGHTS), INT32)
        size = self._weights.size
        # A FILE pointer is only passed on, so an integer serves.
        file = k.call("fopen", INDEX, Pointer(k, "uint8", "%path"), k.table(list(b"rb\0"), "uint8"))
        with k.when(file.ne(0)):
            count = k.call("fread", INDEX, weights, k.constant(1), k.constant(size), file)
            whole = count.eq(size) & (k.call("fgetc", INT32, file) < 0)
            k.call("fclose", INT32, file)
            status.set(int(Status.WRONG_WEIGHTS))
            with k.when(whole):
                words, total = weights.as_dtype("uint64"), k.variable(0, INDEX.of("uint64"))
                with k.loop(size // _WORD) as at:
                    total.set(total.get() + k.load(words + at) * k.cast(at * 2 + 1, "uint64"))
                with k.when(total.get().eq(weights_checksum(self._weights))):
                    status.set(int(Status.OK))
        return status.get()

    def _start(self, k: Builder, model: Pointer) -> None:
        layout = self._layout
        with k.loop(layout.weights // _WORD) as at:
            k.store(_words(model, 0) + at, 0)
        for base, offset in enumerate((layout.weights, layout.arena, layout.faults)):
            k.store_pointer(_words(model, layout.bases) + base, model + offset)
        step, arguments = _words(model, layout.steps), _words(model, layout.arguments)
        for call in self._calls:
            symbol = self._plan.kernels[call.kernel].symbol
            k.declarations[symbol] = f"declare void @{symbol}(ptr, ptr)"
            k.store_pointer(step, Pointer(k, "uint8", f"@{symbol}"))
            k.store_pointer(step + 1, arguments)
            step, arguments = step + 2, arguments + len(call.arguments)
        asked, most = k.cast(Value(k, INT32, "%threads"), "int64"), self._target.threads
        k.call(START, INDEX, model, k.select(asked > 0, k.minimum(asked, most), most))


def _words(model: Pointer, offset: int) -> Pointer:
    return (model + offset).as_dtype("int64")
