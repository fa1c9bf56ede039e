from dataclasses import dataclass

import numpy as np

from tunecli.compiler.weights import WeightPacker


@dataclass(frozen=True)
class Repeat:
    times: int

    def __call__(self, array):
        return np.tile(array, self.times)


def test_weights_lie_aligned_in_the_order_asked_for_and_equal_packings_are_shared():
    weights = WeightPacker({"a": np.arange(3.0), "b": np.arange(20, dtype=np.int32)})
    assert weights.place("b", Repeat(1), (20,)) == 0
    assert weights.place("a") == 128
    assert weights.place("b", Repeat(1), (20,)) == 0
    assert weights.place("b", Repeat(2), (20,)) == 192
    assert weights.packed.ctypes.data % 64 == 0


def test_a_packing_larger_than_the_room_keeps_what_was_placed():
    transposed = np.arange(6, dtype=np.float32).reshape(2, 3).T
    weights = WeightPacker({"a": transposed, "one": np.float32(7).reshape(())})
    weights.place("a")
    offset = weights.place("one", Repeat(1000), (1,))
    assert weights.packed[:24].view(np.float32).tolist() == [0, 3, 1, 4, 2, 5]
    assert (weights.packed[offset : offset + 4000].view(np.float32) == 7).all()
