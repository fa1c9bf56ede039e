"""What a model needs of a device."""

from collections.abc import Mapping
from typing import Protocol

from tunecli.ops.task import Array


class Executor(Protocol):
    """An artifact made ready to run: loaded code, the weights, and one arena.

    The model makes it at its first run and calls it from one thread at a time. It may be dropped
    without being closed.
    """

    def run(self, stage: int, buffers: Mapping[str, Array]) -> None:
        """Run one stage's kernels to their end.

        `buffers` has a dense, aligned array for each host buffer that the stage reads or writes.
        They are other arrays on each call. A fault buffer starts as zero, and a buffer that
        several stages write keeps what the earlier ones wrote.
        """

    def profile(self, stage: int, buffers: Mapping[str, Array]) -> list[float]:
        """As `run`, returning each kernel's time in seconds."""

    def close(self) -> None: ...
