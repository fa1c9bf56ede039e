"""Several kernels for one task with open sizes, of which each call runs one."""

from dataclasses import dataclass

from tunecli.ops.task import Task
from tunecli.schedules.template import Config
from tunecli.sizes import Size


@dataclass(frozen=True)
class Variant:
    most: int
    task: Task
    """The step's task, with the typical sizes that the config is for."""
    config: Config


@dataclass(frozen=True)
class Ranges:
    """A call runs the first variant whose `most` is at least `size`, or else the last.

    The variants are in rising order and have equal packers, so weights are packed once.
    """

    size: Size
    variants: tuple[Variant, ...]
