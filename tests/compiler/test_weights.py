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
    asked = [("b", Repeat(1), (20,)), ("a",), ("b", Repeat(1), (20,)), ("b", Repeat(2), (20,))]
    sections = [weights.place(*arguments) for arguments in asked]
    assert [weights.sections[name].offset for name in sections] == [0, 128, 0, 192]
    assert weights.packed.ctypes.data % 64 == 0


def test_a_packing_larger_than_the_room_keeps_what_was_placed():
    transposed = np.arange(6, dtype=np.float32).reshape(2, 3).T
    weights = WeightPacker({"a": transposed, "one": np.float32(7).reshape(())})
    weights.place("a")
    section = weights.place("one", Repeat(100_000), (1,))
    offset = weights.sections[section].offset
    assert weights.packed[:24].view(np.float32).tolist() == [0, 3, 1, 4, 2, 5]
    assert (weights.packed[offset : offset + 4000].view(np.float32) == 7).all()


def test_large_weights_keep_their_order_though_threads_pack_them():
    arrays = {str(at): np.full(50_000 - 3000 * at, at, np.float32) for at in range(16)}
    weights = WeightPacker(arrays)
    for name, array in arrays.items():
        weights.place(name, Repeat(4), array.shape)
    expected = np.concatenate([np.tile(array, 4) for array in arrays.values()])
    np.testing.assert_array_equal(weights.packed.view(np.float32), expected)
