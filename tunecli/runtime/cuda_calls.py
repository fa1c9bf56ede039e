"""Kernel calls with nothing between them, worked out for one set of sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tunecli.artifact.plan import Artifact
from tunecli.artifact.steps import Address, Call
from tunecli.errors import InputError, ModelError
from tunecli.ir.gpu.launch import MOST_FOR_32_BITS, OPERAND_ALIGNMENT
from tunecli.sizes import substitute
from tunecli.targets.cuda.gpu import Gpu, LoadedKernel

Region: TypeAlias = tuple[str, str | int]
"""One allocation: the weights, the scratch, an arena by its number or a host buffer by its name."""
Place: TypeAlias = tuple[Region, int]

WEIGHTS: Region = ("weights", 0)
SCRATCH: Region = ("scratch", 0)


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
                offsets, self.needs[region] = arena.at(self._sizes)
                self._blocks |= {name: (region, offset) for name, offset in offsets.items()}


@dataclass(frozen=True)
class SizedCall:
    kernel: LoadedKernel
    places: tuple[Place, ...]

    def launch(self, gpu: Gpu, starts: Mapping[Region, int]) -> None:
        gpu.launch(self.kernel, [starts[region] + offset for region, offset in self.places])


class SizedCalls:
    def __init__(
        self,
        artifact: Artifact,
        kernels: Sequence[LoadedKernel],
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
            self.calls.append(SizedCall(sized[number], (*places, (SCRATCH, 0))))
        self.needs = layout.needs | {
            SCRATCH: max(kernel.launches.scratch_bytes for kernel in sized.values())
        }
        self.regions = tuple(dict.fromkeys(one for call in self.calls for one, _ in call.places))

    def launch(self, gpu: Gpu, starts: Mapping[Region, int]) -> None:
        for call in self.calls:
            call.launch(gpu, starts)
