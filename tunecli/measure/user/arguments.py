"""A user's arguments in guarded memory, and the state in which every call must find them."""

from collections.abc import Collection, Mapping

import numpy as np

from tunecli.measure.buffers import GuardedBuffer
from tunecli.measure.device import WrongAnswerError
from tunecli.ops.task import Array
from tunecli.ops.user_kernel import UserKernel


class Arguments:
    """Everything is by an argument's place, and arrays are in their stored shapes."""

    def __init__(
        self, task: UserKernel, initial: Mapping[int, Array], written: Collection[int]
    ) -> None:
        self.task, self.initial, self.written = task, initial, tuple(written)
        self.buffers = {
            place: GuardedBuffer(values.shape, values.dtype.name, writable=True)
            if place in written
            else GuardedBuffer.holding(values)
            for place, values in initial.items()
        }
        self.restore()

    def owner(self, place: int) -> int:
        """An array that is passed twice has the buffer of its first place."""
        same_as = self.task.arguments[place].same_as
        return place if same_as is None else same_as

    def restore(self) -> None:
        for place in self.written:
            np.copyto(self.buffers[place].array, self.initial[place])

    def changed(self, place: int) -> bool:
        return not _same_bytes(self.buffers[place].array, self.initial[place])

    def require_undamaged(self) -> None:
        for place, buffer in self.buffers.items():
            name = self.task.arguments[place].name
            # The buffer's own test would miss values that have only changed places.
            if place not in self.written and self.changed(place):
                raise WrongAnswerError(
                    f"the kernel changed its input {name}; if that is a workspace, "
                    f"declare it with scratch=[{place}]"
                )
            if damage := buffer.damage(name):
                raise WrongAnswerError(damage)


def _same_bytes(first: Array, second: Array) -> bool:
    """Of dense arrays of one type and size. Unlike values, the bytes of NaNs are equal."""
    word = np.uint64 if first.nbytes % 8 == 0 else np.uint8
    return np.array_equal(first.reshape(-1).view(word), second.reshape(-1).view(word))
