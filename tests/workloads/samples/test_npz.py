import numpy as np
import pytest

from tunecli.errors import InputError
from tunecli.ops.task import numpy_type
from tunecli.runtime.inputs import TensorInfo
from tunecli.workloads.samples.npz import read_arrays, write_arrays


def test_any_name_and_dtype_survives(tmp_path):
    arrays = {name: np.arange(3) for name in ("file", "allow_pickle", "/a/b:0", "é.npy")}
    arrays["narrow"] = np.arange(3).astype(numpy_type("bfloat16"))
    write_arrays(tmp_path / "odd.npz", arrays)
    inputs = [TensorInfo(name, [3], array.dtype.name) for name, array in arrays.items()]
    read = read_arrays(tmp_path / "odd.npz", inputs)
    assert {name: (one.dtype, one.tolist()) for name, one in read.items()} == {
        name: (one.dtype, [0, 1, 2]) for name, one in arrays.items()
    }


def test_strings_and_sequences_are_written_without_pickles(tmp_path):
    write_arrays(tmp_path / "out.npz", {"text": np.array(["a"], object), "list": [1.0, 2.0]})
    read = {name: one.tolist() for name, one in read_arrays(tmp_path / "out.npz", []).items()}
    assert read == {"text": ["a"], "list.0": 1.0, "list.1": 2.0}


@pytest.mark.parametrize(
    "header", [b"{'descr': (", b"{'descr': '<f4', 'fortran_order': False, 'shape': (9999,)}"]
)
def test_a_damaged_array_is_explained(header, tmp_path):
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header)
    with pytest.raises(InputError, match="cannot read"):
        read_arrays(tmp_path / "x.npy", [TensorInfo("x", [3], "float32")])
