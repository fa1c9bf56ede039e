import contextlib
import gzip

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.graph.import_harness import CPU, Sketch, interpret, tasks
from tunecli.errors import ModelError, TunecliError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.loading.onnx_file import model_hash
from tunecli.graph.pipeline import optimise

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)


def layer():
    m = Sketch()
    return m.model(m.MatMul(m.input(2, 20), WEIGHT))


def save_external(folder):
    folder.mkdir()
    onnx.save(layer(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())


def the_weight(path):
    (weight,) = load_graph(path).constants.values()
    return weight


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"hello, world\n", "not an ONNX model"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04rest", "PyTorch checkpoint"),
        (gzip.compress(b"x", mtime=0), "gzip"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        load_graph(tmp_path / "model.onnx")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ModelError, match=r"gone\.onnx does not exist"):
        load_graph(tmp_path / "gone.onnx")
    with pytest.raises(ModelError, match="is a folder"):
        model_hash(tmp_path)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    m = Sketch()
    data = m.model(m.Add(m.input(2), 1.0)).SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            load_graph(tmp_path / "cut.onnx")


def test_damaged_files_load_or_give_a_clear_error(tmp_path):
    m = Sketch(11)
    y = m.Relu(m.Conv(m.input(1, 1, 3, 3), m.random(2, 1, 1, 1), pads=[1] * 4, strides=[2, 1]))
    y = m.Softmax(m.Gemm(m.Flatten(m.Transpose(y, perm=[0, 2, 3, 1])), m.input(30, 2)))
    data = m.model(m.ReduceSum(y, axes=[1])).SerializeToString()
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.integers(256)])
        (tmp_path / "damaged.onnx").write_bytes(damaged)
        with contextlib.suppress(TunecliError):
            loaded += bool(optimise(load_graph(tmp_path / "damaged.onnx"), CPU).outputs)
    assert 0 < loaded < 600


def test_external_data_loads_from_any_folder_and_is_hashed(tmp_path, monkeypatch):
    path = save_external(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(the_weight("model/model.onnx"), WEIGHT)
    before = model_hash(path)
    (path.parent / "weights.bin").write_bytes((WEIGHT + 1).tobytes())
    assert model_hash(path) != before


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, r"weights\.bin is missing"),
        (b"", "truncated"),
        (bytes(99), "truncated"),
        (POINTER, "LFS"),
    ],
)
def test_a_bad_data_file_is_named(tmp_path, data, message):
    path = save_external(tmp_path / "model")
    (path.parent / "weights.bin").unlink()
    if data is not None:
        (path.parent / "weights.bin").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        load_graph(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(tmp_path, way):
    path = save_external(tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link").symlink_to(outside)
    point_at(path, {"relative": "../weights.bin", "absolute": str(outside), "link": "link"}[way])
    for read in (load_graph, model_hash):
        with pytest.raises(ModelError, match="outside the model's folder"):
            read(path)


def test_a_download_cache_of_links_loads(tmp_path):
    blobs = save_external(tmp_path / "blobs").parent
    (tmp_path / "snapshot").mkdir()
    for number, name in enumerate(("model.onnx", "weights.bin")):
        (tmp_path / "snapshot" / name).symlink_to((blobs / name).rename(blobs / str(number)))
    np.testing.assert_array_equal(the_weight(tmp_path / "snapshot" / "model.onnx"), WEIGHT)


@pytest.mark.parametrize(
    "shared", [("model.onnx", "weights.bin"), ("model.onnx",), ("weights.bin",)]
)
def test_a_download_cache_with_a_shared_store_loads_but_no_link_leaves_it(tmp_path, shared):
    blobs = save_external(tmp_path / "blobs").parent
    (tmp_path / "hub/models--a/snapshots/main").mkdir(parents=True)
    blobs, snapshot = (
        blobs.rename(tmp_path / "hub/models--a/blobs"),
        tmp_path / "hub/models--a/snapshots/main",
    )
    for number, name in enumerate(("model.onnx", "weights.bin")):
        blob = (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
        if name in shared:
            (tmp_path / f"hub/blobs/0{number}").mkdir(parents=True)
            blob.symlink_to(blob.rename(tmp_path / f"hub/blobs/0{number}/hash"))
    np.testing.assert_array_equal(the_weight(snapshot / "model.onnx"), WEIGHT)
    data = blob.resolve()
    data.symlink_to(data.rename(tmp_path / "hub/token"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_graph(snapshot / "model.onnx")


def test_a_model_over_2_gb_is_mapped_and_not_read(tmp_path):
    m, rows = Sketch(), 600_000
    model = m.model(m.Gather("table", m.feed([rows - 1])))
    table = model.graph.initializer.add(
        name="table",
        data_type=TensorProto.FLOAT,
        dims=[rows, 1024],
        data_location=TensorProto.EXTERNAL,
    )
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "table.bin", "wb") as sparse:
        sparse.seek((rows - 1) * 4096)
        sparse.write(np.full(1024, 7, np.float32).tobytes())
    (row,) = interpret(optimise(load_graph(tmp_path / "model.onnx"), CPU), m.feeds)
    assert (row == 7).all()


@pytest.mark.parametrize("way", ["listed", "node", "sparse", "coordinates"])
def test_weights_give_the_same_task_however_they_are_stored(way):
    model = layer()
    body, weight = model.graph, numpy_helper.from_array(WEIGHT, "w0")
    if way == "listed":
        body.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, WEIGHT.shape))
    else:
        del body.initializer[:]
    if way == "node":
        body.node.append(helper.make_node("Constant", [], ["w0"], value=weight))
    elif way != "listed":
        indices = np.flatnonzero(WEIGHT) if way == "sparse" else np.argwhere(WEIGHT)
        values = numpy_helper.from_array(WEIGHT[WEIGHT != 0], "w0")
        sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), WEIGHT.shape)
        body.sparse_initializer.append(sparse)
    graph = optimise(load_graph(model), CPU)
    assert graph.inputs == ("x0",)
    assert [task.name for task in tasks(graph)] == ["matmul_2x20x30"]
    np.testing.assert_array_equal(the_weight(model), WEIGHT)


@pytest.mark.parametrize("in_memory", [False, True])
def test_large_initializers_are_read_beside_protobuf(tmp_path, in_memory):
    m = Sketch(21)
    arrays = [m.random(41, 33), m.random(3), m.random(5001).astype(ml_dtypes.bfloat16), WEIGHT > 9]
    arrays.append(m.rng.integers(99, size=(1025, 1)))
    data = m.model(*(m.Identity(array) for array in arrays)).SerializeToString()
    (tmp_path / "model.onnx").write_bytes(data)
    graph = load_graph(data if in_memory else tmp_path / "model.onnx")
    for value, array in zip(graph.outputs.values(), arrays, strict=True):
        np.testing.assert_array_equal(graph.constants[value], array, strict=True)
    with pytest.raises(ModelError, match="truncated"):
        load_graph(data[: len(data) // 2])
