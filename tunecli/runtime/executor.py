"""What a model needs of a device."""

from contextlib import AbstractContextManager
from typing import Protocol

from tunecli.artifact.plan import NativeStage
from tunecli.ops.task import Array, Shape


class Context(Protocol):
    """What one run has to itself: arenas, and threads or a stream."""

    def run(self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]) -> None:
        """Run one stage's steps to their end.

        `buffers` gives a dense, aligned array for each host buffer that the stage reads or writes.
        They are other arrays in each run. A fault buffer starts as zero, and a buffer that several
        stages write keeps what the earlier ones wrote. `sizes` has the symbols' values so far. The
        stage adds its results to the first, and the symbols that it sets to the second.
        """

    def profile(
        self, stage: int, buffers: dict[str, Array], sizes: dict[str, int]
    ) -> list[tuple[float, int]]:
        """As `run`, returning the seconds that each of the stage's calls took, and its runs."""

    def empty(self, buffer: str, shape: Shape) -> Array:
        """A new array for a host buffer."""


class Executor(Protocol):
    """An artifact made ready to run: loaded code and the weights.

    The model makes it at its first run. It may be dropped without being closed.
    """

    def context(self) -> AbstractContextManager[Context]:
        """Any thread may ask, and waits until one is free."""

    def restaged(self, stages: tuple[NativeStage, ...]) -> "Executor":
        """An executor of other calls, which shares this one's code and memory while it is open."""

    def close(self) -> None:
        """Waits for the runs in progress."""
