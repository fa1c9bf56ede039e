"""The functions of a model's C export, written in the kernel IR so that no compiler is needed.

An instance is a context: one allocation with its thread pool, its arenas' table and its registers.
Instances share the weights, which lie after a page that counts them.
"""

from collections.abc import Callable
from enum import IntEnum
from itertools import accumulate

import numpy as np

from tunecli.artifact.assembler import Assembler, Operand
from tunecli.artifact.assembler import Value as Held
from tunecli.artifact.bytecode import Require, assemble
from tunecli.artifact.plan import Artifact
from tunecli.c_export.cpu_check import baseline_attributes, cpu_fits
from tunecli.ir.builder import Builder
from tunecli.ir.module import Module
from tunecli.ir.types import INDEX, INT32
from tunecli.ir.values import Pointer, Value
from tunecli.ops.task import Array
from tunecli.targets.cpu.interpreter_code import (
    INTERPRET,
    NO_MEMORY,
    RELEASE,
    Register,
    allocate_pages,
)
from tunecli.targets.cpu.pool_code import START, STOP, pool_bytes
from tunecli.targets.target import CpuTarget

_WORD = 8
_PAGE = 4096
_MOST_ARENA_BYTES = 1 << 46
_CHECKSUM_CHUNK = 1 << 16


class Status(IntEnum):
    OK = 0
    NO_MEMORY = 1
    UNREADABLE_WEIGHTS = 2
    WRONG_WEIGHTS = 3
    BAD_INDEX = 4
    BAD_SIZE = 5
    WRONG_CPU = 6


def weights_checksum(weights: Array) -> int:
    """The words' sum, each times an odd number for its place, so that a reordering shows."""
    words, total = weights.view(np.uint64), 0
    for start in range(0, len(words), _CHECKSUM_CHUNK):
        chunk = words[start : start + _CHECKSUM_CHUNK]
        places = np.arange(start, start + len(chunk), dtype=np.uint64)
        total += int((chunk * (2 * places + 1)).sum())
    return total % 2**64


def entry_point_modules(artifact: Artifact, prefix: str) -> list[str]:
    """The functions that the header declares, for a CPU model without fallbacks."""
    return _EntryPoints(artifact, prefix).modules()


class _EntryPoints:
    def __init__(self, artifact: Artifact, prefix: str) -> None:
        assert isinstance(artifact.target, CpuTarget)
        self._target, self._plan, self._weights = artifact.target, artifact.plan, artifact.weights
        self._prefix = prefix
        self._axes: list[range] = []
        """The registers with each input's shape."""
        self._bytecode = bytecode = assemble(artifact.plan, artifact.sections, self._read_axes)
        words = (
            pool_bytes(self._target.threads) // _WORD,
            1,
            2 * bytecode.arenas,
            len(self._plan.kernels),
            len(bytecode.registers),
        )
        self._status, self._arenas, self._kernels, self._registers, self._words = accumulate(words)

    def modules(self) -> list[str]:
        one_output = "ptr %model, i32 %output"
        functions: dict[str, tuple[str, str, Callable[[Builder], Value | Pointer | None]]] = {
            "check_cpu": ("i32", "", self._check_cpu),
            "create": ("i32", "ptr %result, ptr %path, i32 %threads", self._create),
            "create_context": ("i32", "ptr %result, ptr %model, i32 %threads", self._share),
            "set_shapes": ("i32", "ptr %model, ptr %shapes", self._set_shapes),
            "run": ("i32", "ptr %model, ptr %inputs, ptr %outputs", self._run),
            "output_shape": ("i32", f"{one_output}, ptr %shape", self._output_shape),
            "output_bytes": ("i64", one_output, self._output_bytes),
            "output_data": ("i64", one_output, self._output_data),
            "error": ("i64", "ptr %model", self._error),
            "destroy": ("void", "ptr %model", self._destroy),
        }
        texts = []
        for name, (result, parameters, body) in functions.items():
            k, self._module, symbol = Builder(), Module(), f"{self._prefix}_{name}"
            value = body(k)
            header = f"{result} @{symbol}({parameters}) {baseline_attributes(self._target)}"
            # An address is returned in the register that an int64 is.
            returned = k.address(value) if isinstance(value, Pointer) else value
            self._module.add(symbol, header, k, returned)
            texts.append(self._module.text)
        return texts

    def _read_axes(self, out: Assembler, _: Require, position: int, __: int) -> list[Operand]:
        """An open axis is refused until `set_shapes` has been called."""
        shape = self._plan.buffers[self._plan.inputs[position]].shape or ()
        first = out.allocate(len(shape))
        out.registers[first:] = [size if isinstance(size, int) else -1 for size in shape]
        self._axes.append(range(first, first + len(shape)))
        return [Held(register) for register in self._axes[-1]]

    def _check_cpu(self, k: Builder) -> Value:
        fits = cpu_fits(k, self._module, self._target)
        return k.select(fits, k.constant(int(Status.OK), INT32), int(Status.WRONG_CPU))

    def _create(self, k: Builder) -> Value:
        result, block = Pointer(k, "int64", "%result"), k.local("int64", 1)
        k.store(result, 0)
        status = k.variable(k.call(f"{self._prefix}_check_cpu", INT32))
        with k.when(status.get().eq(0)):
            status.set(int(Status.NO_MEMORY))
            size = k.constant(_PAGE + self._weights.size)
            with k.when(allocate_pages(k, self._target, block, size) > 0):
                users = k.load_pointer(block, "int64")
                k.store(users, 0)
                weights = users.as_dtype("uint8") + _PAGE
                status.set(self._read_weights(k, weights))
                with k.when(status.get().eq(0)):
                    status.set(self._start(k, weights))
                with k.when(status.get().ne(0)):
                    k.call("free", None, users)
        return status.get()

    def _share(self, k: Builder) -> Value:
        return self._start(k, k.load_pointer(self._register(k, Register.WEIGHTS), "uint8"))

    def _set_shapes(self, k: Builder) -> Value:
        for position, registers in enumerate(self._axes):
            shape = k.load_pointer(Pointer(k, "int64", "%shapes") + position, "int64")
            with k.loop(len(registers)) as axis:
                k.store(self._register(k, registers.start) + axis, k.load(shape + axis))
        return self._interpret(k, self._bytecode.bind)

    def _run(self, k: Builder) -> Value:
        bytecode, plan = self._bytecode, self._plan
        for parameter, names in (("%inputs", plan.inputs), ("%outputs", plan.outputs.values())):
            registers = k.table([bytecode.buffers[name] for name in names])
            with k.loop(len(names)) as at:
                address = k.load(Pointer(k, "int64", parameter) + at)
                k.store(self._register(k, k.load(registers + at)), address)
        status = k.variable(self._interpret(k, bytecode.bind))
        with k.when(status.get().eq(0)):
            status.set(self._interpret(k, bytecode.stages[0]))
        return status.get()

    def _output_shape(self, k: Builder) -> Value:
        first = self._of_output(k, lambda name: self._bytecode.shapes[name].start)
        k.store_pointer(Pointer(k, "int64", "%shape"), self._register(k, first))
        rank = self._of_output(k, lambda name: len(self._plan.buffers[name].shape or ()))
        return k.cast(rank, "int32")

    def _output_bytes(self, k: Builder) -> Value:
        register = self._of_output(k, lambda name: self._bytecode.shapes[name].stop)
        return k.load(self._register(k, register))

    def _output_data(self, k: Builder) -> Value:
        return k.load(self._register(k, self._of_output(k, self._bytecode.buffers.__getitem__)))

    def _error(self, k: Builder) -> Pointer:
        messages = [failure.message for failure in self._bytecode.failures.values()]
        texts = [
            f"{text}\0".encode(errors="backslashreplace")
            for text in ("the inputs need more memory than there is", "", *messages)
        ]
        starts = k.table(list(accumulate(map(len, texts), initial=0)))
        status = k.load(Pointer(k, "int64", "%model") + self._status)
        return k.table(list(b"".join(texts)), "uint8") + k.load(starts + (status - NO_MEMORY))

    def _destroy(self, k: Builder) -> None:
        model = Pointer(k, "int64", "%model")
        with k.when(k.address(model).ne(0)):
            k.call(STOP, None, model)
            k.call(RELEASE, None, model + self._arenas, k.constant(self._bytecode.arenas))
            weights = k.load_pointer(self._register(k, Register.WEIGHTS), "uint8")
            with k.when(_count_user(k, weights, -1).eq(1)):
                k.call("free", None, weights - _PAGE)
            k.call("free", None, model)

    def _register(self, k: Builder, number: Value | int) -> Pointer:
        offset = number if isinstance(number, Value) else int(number)
        return Pointer(k, "int64", "%model") + self._registers + offset

    def _of_output(self, k: Builder, number: Callable[[str], int]) -> Value:
        table = k.table([number(name) for name in self._plan.outputs.values()])
        return k.load(table + k.cast(Value(k, INT32, "%output"), "int64"))

    def _interpret(self, k: Builder, entry: int) -> Value:
        result = k.call(INTERPRET, INDEX, self._register(k, 0), k.constant(entry))
        k.store(Pointer(k, "int64", "%model") + self._status, result)
        failures = self._bytecode.failures.values()
        failed = (Status.BAD_INDEX if one.kind == "index" else Status.BAD_SIZE for one in failures)
        statuses = k.table([int(one) for one in (Status.NO_MEMORY, Status.OK, *failed)], "int32")
        return k.load(statuses + (result - NO_MEMORY))

    def _start(self, k: Builder, weights: Pointer) -> Value:
        """Make an instance."""
        bytecode, result = self._bytecode, Pointer(k, "int64", "%result")
        made = allocate_pages(k, self._target, result, k.constant(_WORD * self._words)) > 0
        with k.when(made):
            model = k.load_pointer(result, "int64")
            registers = model + self._registers
            with k.loop(self._registers) as at:
                k.store(model + at, 0)
            initial = k.table(bytecode.registers.tolist())
            with k.loop(len(bytecode.registers)) as at:
                k.store(registers + at, k.load(initial + at))
            for register, pointer in {
                Register.REGISTERS: registers,
                Register.CODE: k.table(bytecode.code.ravel().tolist(), "int32"),
                Register.POOL: model,
                Register.ARENAS: model + self._arenas,
                Register.WEIGHTS: weights,
                Register.KERNELS: model + self._kernels,
            }.items():
                k.store_pointer(registers + int(register), pointer)
            k.store(registers + int(Register.MEMORY), _MOST_ARENA_BYTES)
            for at_word, kernel in enumerate(self._plan.kernels, self._kernels):
                k.declarations[kernel.symbol] = f"declare void @{kernel.symbol}(ptr, ptr)"
                k.store_pointer(model + at_word, Pointer(k, "uint8", f"@{kernel.symbol}"))
            _count_user(k, weights, 1)
            asked, most = k.cast(Value(k, INT32, "%threads"), "int64"), self._target.threads
            k.call(START, INDEX, model, k.select(asked > 0, k.minimum(asked, most), most))
        return k.select(made, k.constant(int(Status.OK), INT32), int(Status.NO_MEMORY))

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


def _count_user(k: Builder, weights: Pointer, change: int) -> Value:
    """Returns the count before."""
    return k.emit(INDEX, f"atomicrmw add {(weights - _PAGE).typed}, i64 {change} seq_cst")
