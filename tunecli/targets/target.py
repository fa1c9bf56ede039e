"""Hardware as data: all that a template may know of the machine.

A target's instance fields are stored in logs and compiled models. Its class fields say what any
target of its kind can do, so that other code need not ask which kind it has.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias


@dataclass(frozen=True)
class CpuTarget:
    kind: ClassVar[str] = "llvm"
    device_type: ClassVar[str] = "cpu"
    provider: ClassVar[str] = "CPUExecutionProvider"
    """ONNX Runtime's name for the device."""
    operand_alignment: ClassVar[int] = 1
    """The bytes on which a kernel's operands must start."""
    computes_float16: ClassVar[bool] = False
    """Whether it has kernels for float16 tasks. Otherwise they are computed in float32."""
    has_tensor_cores: ClassVar[bool] = False
    has_emulator: ClassVar[bool] = False
    """Whether kernels that are not timed are checked in an emulator."""
    may_overlap_launches: ClassVar[bool] = False
    has_fast_threads: ClassVar[bool] = True
    """Whether a long loop on one thread can beat more work that is shared out."""
    checks_on_first_use: ClassVar[bool] = False
    """Whether a model's kernels must pass their checks on each device before they run there."""

    triple: str
    cpu: str
    features: tuple[str, ...]
    """LLVM's names, without signs, of the instruction sets that generated code may use."""
    threads: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    """Of one core."""
    l3_bytes: int = 16 << 20
    """Shared between the cores."""

    @property
    def host_threads(self) -> int:
        """The threads of this machine on which its kernels run."""
        return self.threads

    @property
    def last_cache_bytes(self) -> int:
        return self.l3_bytes

    @property
    def architecture(self) -> str:
        """`x86_64` or `aarch64`."""
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def lanes(self) -> int:
        """Float32 values in a vector."""
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features or self.architecture == "aarch64" else 16


@dataclass(frozen=True)
class CudaTarget:
    kind: ClassVar[str] = "cuda"
    device_type: ClassVar[str] = "cuda"
    provider: ClassVar[str] = "CUDAExecutionProvider"
    operand_alignment: ClassVar[int] = 16
    computes_float16: ClassVar[bool] = True
    has_tensor_cores: ClassVar[bool] = True
    has_emulator: ClassVar[bool] = True
    has_fast_threads: ClassVar[bool] = False
    checks_on_first_use: ClassVar[bool] = True
    host_threads: ClassVar[int] = 0

    capability: int
    """90 for sm_90."""
    device: str = ""
    """The GPU's name, or empty where the target was not detected from one."""
    multiprocessors: int = 80
    shared_bytes: int = 48 << 10
    """The most that one block can be given."""
    threads_per_block: int = 1024
    registers_per_block: int = 65536
    l2_bytes: int = 4 << 20
    overlaps_launches: bool = False
    """Kernels are built for programmatic dependent launch. Only a run's timing of the whole model
    turns this on, so a target's text cannot."""

    @property
    def may_overlap_launches(self) -> bool:
        return self.capability >= 90

    @property
    def last_cache_bytes(self) -> int:
        return self.l2_bytes


Target: TypeAlias = CpuTarget | CudaTarget
