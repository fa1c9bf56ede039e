"""What each generation of GPU offers, as data."""

from dataclasses import dataclass, replace

from tunecli.errors import TargetError
from tunecli.ir.gpu.launch import Launch
from tunecli.targets.target import CudaTarget

REGISTERS_PER_THREAD = 255
MOST_BLOCKS = (1 << 31) - 1
MOST_PARTS = 65535
# Its PTX is version 7.8, which every driver that cuda-bindings works with accepts.
_NEWEST_PTX = 90


@dataclass(frozen=True)
class Architecture:
    """One multiprocessor's limits, and the size and speed of a typical card that has it.

    The limits are those of the CUDA programming guide. The speeds only rank configs.
    """

    shared_bytes: int
    """Of a multiprocessor."""
    reserved_bytes: int
    """The shared memory that the driver keeps for each block."""
    resident_threads: int
    resident_blocks: int
    float_rate: int
    """Float32 multiply-adds a cycle."""
    tensor_rate: int
    """Float16 multiply-adds a cycle that warp-wide matrix instructions can reach."""
    multiprocessors: int
    l2_bytes: int
    cycles_per_s: float
    memory_bytes_per_s: float


_AMPERE = Architecture(100 << 10, 1024, 1536, 16, 128, 512, 72, 6 << 20, 1.7e9, 6e11)
_HOPPER = Architecture(228 << 10, 1024, 2048, 32, 128, 1280, 132, 50 << 20, 1.75e9, 3e12)
_ADA = replace(_AMPERE, resident_blocks=24, multiprocessors=128, l2_bytes=72 << 20)
_ARCHITECTURES = {
    75: Architecture(64 << 10, 0, 1024, 16, 64, 512, 40, 4 << 20, 1.5e9, 3e11),
    80: Architecture(164 << 10, 1024, 2048, 32, 64, 1024, 108, 40 << 20, 1.4e9, 1.5e12),
    86: _AMPERE,
    87: Architecture(164 << 10, 1024, 1536, 16, 128, 1024, 16, 4 << 20, 1.3e9, 2e11),
    89: _ADA,
    90: _HOPPER,
    100: _HOPPER,
    103: _HOPPER,
    120: _ADA,
    121: _ADA,
}
OLDEST_CAPABILITY = min(_ARCHITECTURES)


def architecture(target: CudaTarget) -> Architecture:
    """A GPU that is newer than this table counts as the latest one before it."""
    return _ARCHITECTURES[max(known for known in _ARCHITECTURES if known <= target.capability)]


def architecture_target(capability: int) -> CudaTarget:
    """A typical card of one architecture, for building where there is none to ask."""
    if capability not in _ARCHITECTURES:
        names = ", ".join(f"sm_{known}" for known in _ARCHITECTURES)
        raise TargetError(f"unknown CUDA architecture sm_{capability}; use -arch= one of {names}")
    known = _ARCHITECTURES[capability]
    return CudaTarget(
        capability,
        multiprocessors=known.multiprocessors,
        shared_bytes=known.shared_bytes - known.reserved_bytes,
        l2_bytes=known.l2_bytes,
    )


def ptx_capability(target: CudaTarget) -> int:
    """The architecture that PTX is written for. The driver translates it for any later one."""
    return max(known for known in _ARCHITECTURES if known <= min(target.capability, _NEWEST_PTX))


def why_not_launchable(launch: Launch, target: CudaTarget) -> str | None:
    """Of a launch whose sizes are fixed."""
    limits = (
        ("threads in a block", launch.threads, target.threads_per_block),
        ("bytes of shared memory", launch.shared_bytes, target.shared_bytes),
        ("blocks", launch.blocks, MOST_BLOCKS),
        ("parts", launch.parts, MOST_PARTS),
    )
    for what, needed, most in limits:
        if needed > most:
            return f"the kernel needs {needed} {what}, and sm_{target.capability} allows {most}"
    return None
