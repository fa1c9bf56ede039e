"""A kernel that the user wrote, as a task. Its code and its data travel apart from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from tunecli.ops.digest import digest
from tunecli.ops.task import Array, Operand, Task

Value: TypeAlias = bool | int | float | str
Language: TypeAlias = Literal["c", "c++", "cuda", "python", "recorded"]


@dataclass(frozen=True)
class Parameter:
    name: str
    values: tuple[Value, ...]
    default: Value


@dataclass(frozen=True)
class Argument:
    name: str
    kind: Literal["array", "scalar", "object"]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    role: Literal["open", "output", "scratch"] = "open"
    """An open array is an input, unless the default config writes to it."""
    device: str = ""
    """Where a PyTorch tensor lies. Empty for a NumPy array."""
    symbol: bool = False
    """Whether it is copied to the CUDA `__constant__` variable of its name."""
    passed: bool = True
    """False where the kernel sees it only as that variable."""


@dataclass(frozen=True, kw_only=True)
class UserKernel(Task):
    kind: ClassVar[str] = "user_kernel"

    function: str
    language: Language
    parameters: tuple[Parameter, ...]
    conditions: tuple[str, ...] = ()
    arguments: tuple[Argument, ...] = ()
    flags: tuple[str, ...] = ()
    """With folders spelt relative to the source's own, so that a checkout may move."""
    grid: tuple[str, ...] = ()
    block: tuple[str, ...] = ()
    shared_bytes: str = "0"
    rtol: float | None = None
    atol: float | None = None
    compiler: str = ""
    """Its name and version."""
    contents: str = ""
    """The hash of the source, its headers and the scalars' values, or of the recorded times."""
    dtype: str = "user"

    @property
    def name(self) -> str:
        return f"{self.function}_{digest(self)}"

    @property
    def flops(self) -> int:
        return 0

    @property
    def inputs(self) -> tuple[Operand, ...]:
        """Which arrays it writes is known only once it has run, so all count as inputs."""
        arrays = (argument for argument in self.arguments if argument.kind == "array")
        return tuple(Operand(array.name, array.shape, array.dtype) for array in arrays)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return ()

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        raise TypeError(f"{self.function} is judged by its expected values or its default config")

    def values_of(self, config: Mapping[str, Value]) -> dict[str, Value]:
        """A config without its template and version."""
        return {parameter.name: config[parameter.name] for parameter in self.parameters}
