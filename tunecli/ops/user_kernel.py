"""A kernel that the user wrote, as a task. Its code and its data travel apart from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from tunecli.ops.digest import digest
from tunecli.ops.task import Array, Operand, Task

TEMPLATE_PREFIX = "user."
"""Starts the `template` of every config of such a task."""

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
    column_major: bool = False
    same_as: int | None = None
    """The place of an earlier argument that is this very array."""
    scratch: bool = False
    """Any config may leave anything in it. Others are inputs, unless the default writes them."""
    device: str = ""
    """Where a PyTorch tensor lies. Empty for a NumPy array."""
    symbol: bool = False
    """Whether it is copied to the CUDA `__constant__` variable of its name."""
    passed: bool = True
    """False where the kernel sees it only as that variable."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """That of a row-major array with the same bytes."""
        return self.shape[::-1] if self.column_major else self.shape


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
    def lineage(self) -> str:
        """Equal for versions of a kernel whose times compare, whatever their source."""
        recorded = self.parameters if self.language == "recorded" else ()
        shapes = tuple((argument.dtype, argument.shape) for argument in self.arguments)
        return f"{self.function}_{digest((shapes, recorded))}"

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

    def definitions(self, config: Mapping[str, Value]) -> dict[str, str]:
        """A config as the preprocessor's macros."""
        return {
            name: str(int(value) if isinstance(value, bool) else value)
            for name, value in self.values_of(config).items()
        }
