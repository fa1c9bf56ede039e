"""Kernel calls with nothing between them, worked out for one set of sizes."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cachetools import LRUCache

from tunecli.artifact.plan import Artifact
from tunecli.artifact.steps import Address, Call
from tunecli.errors import InputError, ModelError
from tunecli.ir.gpu.launch import MOST_FOR_32_BITS, OPERAND_ALIGNMENT
from tunecli.runtime.cuda_table import SymbolTable
from tunecli.sizes import Size, substitute, symbols_in
from tunecli.targets.cuda.gpu import Gpu, LoadedKernel

Region: TypeAlias = tuple[str, str | int]
"""One allocation: the weights, the scratch, an arena by its number or a host buffer by its name."""
Place: TypeAlias = tuple[Region, int]

WEIGHTS: Region = ("weights", 0)
SCRATCH: Region = ("scratch", 0)
TABLE: Region = ("table", 0)
KEPT_SIZES = 512
_LEAST_ROOM = 4096


def _with_room(nbytes: int) -> int:
    """Rounded up by at most a quarter, so that what grows with each token seldom moves."""
    step = max(_LEAST_ROOM, 1 << max(nbytes.bit_length() - 3, 0))
    return max(-(-nbytes // step), 0) * step


class Layout:
    """Where operands lie at some sizes, and how many bytes of their regions that takes."""

    def __init__(self, artifact: Artifact, sizes: Mapping[str, int]) -> None:
        self._artifact, self._sizes = artifact, sizes
        self._blocks: dict[str, Place] = {}
        self.needs: dict[Region, int] = {}

    def place(self, address: Address) -> Place:
        offset = substitute(address.offset, self._sizes)
        if address.region == "host":
            return ("host", address.buffer), offset
        if address.region == "weights":
            return WEIGHTS, self._artifact.sections[address.buffer].offset + offset
        if address.buffer not in self._blocks:
            self._lay_out(address.buffer)
        region, start = self._blocks[address.buffer]
        return region, start + offset

    def _lay_out(self, block: str) -> None:
        """Only an arena that is in use: the sizes of the others may not be known yet."""
        for number, arena in enumerate(self._artifact.plan.arenas):
            if any(one.name == block for one in arena.blocks):
                region = ("arena", number)
                offsets, self.needs[region] = (
                    arena.lay_out(self._room_for, operator.add, max)
                    if self._artifact.plan.cache
                    else arena.at(self._sizes)
                )
                self._blocks |= {name: (region, offset) for name, offset in offsets.items()}

    def _room_for(self, nbytes: Size) -> int:
        return _with_room(substitute(nbytes, self._sizes))


@dataclass(frozen=True)
class SizedCall:
    kernel: LoadedKernel
    places: tuple[Place, ...]
    entry: int | None
    """Where its symbols are in the table, if it reads them from there."""

    def launch(self, gpu: Gpu, starts: Mapping[Region, int], overlap: bool = False) -> None:
        addresses = [starts[region] + offset for region, offset in self.places]
        table = 0 if self.entry is None else starts[TABLE] + self.entry
        gpu.launch(self.kernel, addresses, table, overlap)


class SizedCalls:
    def __init__(
        self,
        artifact: Artifact,
        kernels: Sequence[LoadedKernel],
        table: SymbolTable,
        calls: Sequence[Call],
        sizes: Mapping[str, int],
    ) -> None:
        layout, chosen = Layout(artifact, sizes), [call.kernel_at(sizes) for call in calls]
        sized = {number: kernels[number].at(sizes) for number in set(chosen)}
        self.calls = []
        for call, number in zip(calls, chosen, strict=True):
            if max(sized[number].launches.indexed_in_32_bits, default=0) >= MOST_FOR_32_BITS:
                raise InputError(
                    f"these sizes give {call.node} {MOST_FOR_32_BITS} elements or more; pass "
                    "smaller inputs, or compile again with the range of each size in --dim"
                )
            addresses = call.inputs + call.outputs
            places = [layout.place(address) for address in addresses]
            for address, (_, offset) in zip(addresses, places, strict=True):
                buffer = artifact.plan.buffers[address.buffer] if address.region == "host" else None
                # A misaligned vector load would end the context, and every model that shares it.
                if offset % OPERAND_ALIGNMENT and not (buffer and buffer.kind == "fault"):
                    raise ModelError(f"an operand of {call.node} is misaligned; compile it again")
            self.calls.append(
                SizedCall(sized[number], (*places, (SCRATCH, 0)), table.entries.get(number))
            )
        self.needs = layout.needs | {
            SCRATCH: _with_room(max(kernel.launches.scratch_bytes for kernel in sized.values()))
        }
        self.regions = tuple(dict.fromkeys(one for call in self.calls for one, _ in call.places))

    def launch(self, gpu: Gpu, starts: Mapping[Region, int], overlap: bool) -> None:
        for call in self.calls:
            call.launch(gpu, starts, overlap)


class CallGroup:
    """Calls with nothing between them. Sizes that give the same launches share one `SizedCalls`.

    So a decoder's tokens replay one graph until a grid grows or a buffer moves.
    """

    def __init__(
        self,
        artifact: Artifact,
        kernels: Sequence[LoadedKernel],
        table: SymbolTable,
        calls: Sequence[Call],
    ) -> None:
        self._arguments = artifact, kernels, table, calls
        addresses = [address for call in calls for address in call.inputs + call.outputs]
        buffers = {address.buffer for address in addresses}
        exact = [address.offset for address in addresses]
        rounded = [
            block.nbytes
            for arena in artifact.plan.arenas
            if any(block.name in buffers for block in arena.blocks)
            for block in arena.blocks
        ]
        tabled: list[Size] = []
        for number in {number for call in calls for number in call.kernels}:
            launches, symbols = kernels[number].launches, artifact.plan.kernels[number].sizes
            exact += [side for grid in launches.grids for side in (grid.blocks, grid.parts)]
            rounded += [launches.scratch_bytes, *launches.indexed_in_32_bits]
            (tabled if number in table.entries else exact).extend(symbol.size for symbol in symbols)
        self._choices = [
            *{(call.size, call.smaller): call for call in calls if call.smaller}.values()
        ]
        self._watched = tuple({*exact}), tuple({*rounded})
        symbols = symbols_in((self._watched, tabled, self._choices))
        self.is_fixed = not symbols
        self._steady = [symbol.name for symbol in symbols if symbol.name not in table.growing]
        self._growing = LRUCache[Hashable, list[list[Size]]](KEPT_SIZES)
        """By the other symbols' values, the watched sizes that still depend on growing ones."""
        self._sized = LRUCache[Hashable, SizedCalls](KEPT_SIZES)

    def at(self, sizes: Mapping[str, int]) -> SizedCalls:
        steady = tuple(sizes[name] for name in self._steady)
        if steady not in self._growing:
            rest = substitute(self._watched, dict(zip(self._steady, steady, strict=True)))
            self._growing[steady] = [list(filter(symbols_in, {*own})) for own in rest]
        exact, rounded = self._growing[steady]
        key = (
            steady,
            *(substitute(size, sizes) for size in exact),
            *(_with_room(substitute(size, sizes)) for size in rounded),
            *(call.kernel_at(sizes) for call in self._choices),
        )
        if key not in self._sized:
            self._sized[key] = SizedCalls(*self._arguments, sizes)
        return self._sized[key]
