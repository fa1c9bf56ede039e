"""What a user writes in Python to describe a kernel. It is checked when it is tuned."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

Sides: TypeAlias = str | int | Sequence[str | int]


@dataclass(frozen=True, kw_only=True, eq=False)
class Tunable:
    parameters: Mapping[str, Iterable[Any]]
    """Each one's numbers, bools or strings. The first values make the default config."""
    conditions: str | Sequence[str] = ()
    """Python expressions over the parameters, all of which a config must satisfy."""
    arguments: Sequence[Any] = field(default=(), repr=False)
    """They are copied, and never changed."""
    expected: Any = field(default=None, repr=False)
    """For each argument its values after a call, or None. Without it the default is the judge."""
    scratch: Sequence[int] = ()
    """The places of arguments in which a config may leave anything."""
    rtol: float | None = None
    atol: float | None = None
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Kernel(Tunable):
    """The function `name` in a .c, .cpp or .cu file. Each parameter is defined as a macro."""

    source: str | os.PathLike[str]
    _: KW_ONLY
    flags: str | Sequence[str] = ()
    grid: Sides | None = None
    block: Sides | None = None
    """For CUDA, up to three expressions each: the blocks of the grid, and a block's threads."""
    shared_bytes: str | int = 0
    """For CUDA, the dynamic shared memory of a block."""
    constants: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For CUDA, the arrays to copy into `__constant__` variables, by name."""


@dataclass(frozen=True, eq=False)
class Function(Tunable):
    """A callable, which is called as `function(*arguments, **config)`.

    An `expected` that is not a list is the value that it should return.
    """

    function: Callable[..., object]
