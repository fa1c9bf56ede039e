from itertools import chain

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tunecli.errors import TunecliError
from tunecli.workloads.samples.sources import read_samples

INPUTS = {"x": (("rows", 3), "float32"), "ids": (("rows",), "int64")}


def sample(rows=2, value=0):
    return {"x": np.full((rows, 3), value, np.float32), "ids": np.arange(rows)}


def test_both_kinds_of_folder_and_a_generator_give_the_same_samples(tmp_path):
    samples = [sample(rows) for rows in (1, 2, 5)]
    for index, feed in enumerate(samples):
        (folder := tmp_path / "onnx" / f"test_data_set_{index}").mkdir(parents=True)
        for place, array in enumerate(feed.values()):
            onnx.save_tensor(numpy_helper.from_array(array), folder / f"input_{place}.pb")
        np.savez(tmp_path / f"{index}.npz", **dict(reversed(feed.items())))
    (tmp_path / "._0.npz").write_text("left by an archiver")
    read = [read_samples(one, INPUTS) for one in (tmp_path, tmp_path / "onnx", iter(samples))]
    assert len({one.digest for one in read}) == 1
    assert [shapes["x"] for shapes in read[0].shapes] == [(1, 3), (2, 3), (5, 3)]


def test_copies_count_once_and_many_samples_are_thinned_evenly():
    assert len(read_samples([sample()] * 5, INPUTS).kept) == 1

    def refilled(feed):
        for value in range(5000):
            feed["x"][:] = value
            yield feed

    read = read_samples(chain(refilled(sample()), [sample(), sample(9)]), INPUTS)
    assert len(read.shapes) == 5002
    assert [kept.feed["x"][0, 0] for kept in read.kept[:2500]] == list(range(0, 5000, 2))
    assert read.kept[-1].shapes["x"] == (9, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": np.arange(2), "ids": None}, "no input 'idz' .did you mean 'ids'"),
        ({"ids": None}, "no array was given for 'ids'"),
        ({"x": np.zeros((2, 3))}, "'x' has dtype float64 but the model takes float32"),
        ({"x": np.zeros(3, np.float32)}, "'x' has rank 1, not 2"),
        ({"x": np.zeros((2, 4), np.float32)}, r"shape \[2, 4\], where the model takes \[rows, 3\]"),
        ({"ids": np.arange(7)}, "rows is 2 in 'x' and 7 in 'ids'"),
        (sample(value=np.nan), "'x' holds NaN"),
        (sample(value=np.inf), "'x' holds an infinity"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, change, message):
    np.savez(tmp_path / "good.npz", **sample())
    arrays = {name: array for name, array in (sample() | change).items() if array is not None}
    np.savez(tmp_path / "odd.npz", **arrays)
    with pytest.raises(TunecliError, match=rf"odd\.npz: .*{message}"):
        read_samples(tmp_path, INPUTS)


def test_what_holds_no_samples_is_refused(tmp_path):
    for name in ("npz/0.npz", "pb/test_data_set_0/input_0.pb"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"\xff" * 9)
    for source, message in [
        (tmp_path / "absent", "No such file"),
        (tmp_path / "npz" / "0.npz", "Not a directory"),
        (tmp_path, "holds no .npz file"),
        (tmp_path / "npz", "cannot read"),
        (tmp_path / "pb", "as an ONNX tensor"),
        ([], "no samples"),
        (sample(), "not a dict"),
        ([np.zeros(3)], "sample 0: it is a ndarray"),
    ]:
        with pytest.raises(TunecliError, match=message):
            read_samples(source, INPUTS)
