import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.graph.import_harness import CPU, Sketch, run_peer, tasks, work
from tests.kernel_harness import host_targets
from tunecli.compiler.compile import compile_program
from tunecli.errors import ModelError
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import optimise, prepare
from tunecli.ops.blockwise import BlockwiseMatmul
from tunecli.ops.epilogue import Epilogue
from tunecli.ops.matmul import Matmul
from tunecli.targets.target import CpuTarget, CudaTarget

HOST = host_targets()[0]
MICROSOFT = {"domain": "com.microsoft"}


def model_of(m, *outputs):
    model = m.model(*outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def checked(m, *outputs, tolerance=2e-5):
    """The optimised graph, once its compiled model has given ONNX Runtime's answers."""
    model = model_of(m, *outputs)
    graph = load_graph(model)
    found = compile_program(prepare(graph, HOST), HOST, fallback=False).run(None, m.feeds)
    for got, expected in zip(found, run_peer(model, m.feeds), strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, atol=tolerance * np.abs(expected).max())
    return optimise(graph, HOST)


def random_bytes(m, *shape):
    return m.rng.integers(256, size=shape, dtype=np.uint8)


def nbits(m, x, k, n, *rest, bits=4, block=32, zero_points=None, **attributes):
    blocks = -(-k // block)
    zeros = {
        None: "",
        "packed": random_bytes(m, n, -(-blocks * bits // 8)),
        "float": m.random(n, blocks) + 7,
    }[zero_points]
    weight, scales = random_bytes(m, n, blocks, block * bits // 8), m.random(n, blocks) / 2**bits
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block, **MICROSOFT, **attributes}
    return m.MatMulNBits(x, weight, scales, zeros, *rest, **attributes)


@pytest.mark.parametrize(
    ("bits", "block", "zero_points"),
    [(4, 32, None), (4, 16, "packed"), (4, 64, "float"), (8, 128, "packed"), (2, 32, None)],
)
def test_matmul_nbits_is_one_task_with_its_bias(bits, block, zero_points):
    m = Sketch()
    x, bias = m.input(2, 3, 72), m.random(19)
    y = nbits(m, x, 72, 19, "", bias, bits=bits, block=block, zero_points=zero_points)
    graph = checked(m, y)
    (task,) = tasks(graph)
    assert (task.bits, task.block, task.epilogue) == (max(bits, 4), block, Epilogue(bias=True))
    assert not work(graph)


def test_accuracy_level_4_rounds_the_input_where_that_is_faster():
    m = Sketch()
    y = nbits(m, m.input(5, 96), 96, 40, accuracy_level=4)
    checked(m, y, tolerance=2e-2)
    plain_arm = CpuTarget("aarch64-linux-gnu", "generic", ("neon",), 1)
    graph = load_graph(model_of(m, y))
    assert [tasks(optimise(graph, one))[0].rounds_input for one in (CPU, plain_arm)] == [1, 0]


def test_siblings_merge_and_what_follows_is_fused():
    m = Sketch()
    x = m.input(3, 64)
    first, second = (nbits(m, x, 64, 32, zero_points="packed") for _ in range(2))
    joined = m.Max(m.Add(first, m.random(32)), second)
    y = m.Add(m.Relu(m.Mul(nbits(m, joined, 32, 64), m.random(64))), x)
    assert tasks(checked(m, y)) == [
        BlockwiseMatmul(3, 64, 64, zero_points="uint8", epilogue=Epilogue(bias=True)),
        BlockwiseMatmul(3, 32, 64, epilogue=Epilogue(residual="after", activation="relu")),
    ]


def test_float16_is_computed_in_float32():
    m = Sketch(dtype="float16")
    (task,) = tasks(checked(m, nbits(m, m.input(2, 64), 64, 8), tolerance=5e-3))
    assert task == BlockwiseMatmul(2, 64, 8)


@pytest.mark.parametrize("shuffled", [False, True])
def test_group_indices(shuffled):
    m = Sketch()
    groups = np.arange(64, dtype=np.int32) // 16
    groups = m.rng.permutation(groups) if shuffled else groups
    (task,) = tasks(checked(m, nbits(m, m.input(2, 64), 64, 8, groups, block=16)))
    assert type(task) is (Matmul if shuffled else BlockwiseMatmul)


def test_a_constant_or_an_empty_input():
    m = Sketch()
    y = m.Add(nbits(m, m.random(2, 32), 32, 8), m.input(2, 8))
    checked(m, y)
    m = Sketch()
    y = nbits(m, m.input(0, 32), 32, 8)
    model = compile_program(prepare(load_graph(model_of(m, y)), HOST), HOST, fallback=False)
    assert model.run(None, m.feeds)[0].shape == (0, 8)


def test_a_gpu_keeps_the_weight_in_blocks():
    m = Sketch()
    y = nbits(m, m.input(2, 40), 40, 8, zero_points="packed")
    (node,) = optimise(load_graph(model_of(m, y)), CudaTarget(90)).nodes
    assert node.task == BlockwiseMatmul(2, 40, 8, zero_points="uint8")


@pytest.mark.parametrize(
    ("dtype", "block", "transposed", "zero_points", "expected"),
    [
        ("int4", 32, False, False, 32),
        ("uint4", 16, True, True, 16),
        ("uint4", 0, False, False, 32),
        ("int8", 48, False, True, 16),
        ("int8", 20, False, True, None),
    ],
)
def test_a_dequantised_weight(dtype, block, transposed, zero_points, expected):
    m, limits = Sketch(opset=21), ml_dtypes.iinfo(np.dtype(dtype))

    def codes(*shape):
        return m.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    table = (-(-100 // block), 9) if block else (9,)
    arrays = [codes(100, 9), m.random(*table), *[codes(*table)] * zero_points]
    arrays = [np.ascontiguousarray(one.T) for one in arrays] if transposed else arrays
    weight = m.DequantizeLinear(*arrays, axis=int(transposed or not block), block_size=block)
    (task,) = tasks(checked(m, m.Gemm(m.input(3, 100), weight, transB=int(transposed))))
    assert getattr(task, "block", None) == expected


@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 4), ("uint8", 8), ("int4", 4), ("uint4", 4)])
@pytest.mark.parametrize("zero_points", [False, True])
def test_gather_block_quantized(dtype, bits, zero_points):
    m = Sketch(opset=21)
    per_byte = 8 // bits if dtype == "uint8" else 1
    data, zeros = (random_bytes(m, 7, size // per_byte).astype(dtype) for size in (64, 4))
    indices = m.feed(np.array([[6, 0, -2], [1, 1, 3]]))
    inputs = data, indices, m.random(7, 4), *[zeros] * zero_points
    checked(m, m.GatherBlockQuantized(*inputs, bits=bits, block_size=16, **MICROSOFT))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"K": 33}, "K, which is 33"),
        ({"K": "32"}, "K must be a positive integer"),
        ({"N": 9}, "must have 144 values"),
        ({"N": -1}, "N must be a positive integer"),
        ({"block_size": 24}, "power of two"),
        ({"block_size": 1 << 40}, "must have"),
    ],
)
def test_attributes_that_do_not_fit_are_named(changes, message):
    m = Sketch()
    y = nbits(m, m.input(2, 32), 32, 8)
    (node,) = m.nodes
    given = {one.name: one.i for one in node.attribute} | changes
    node.ClearField("attribute")
    node.attribute.extend(helper.make_attribute(*pair) for pair in given.items())
    with pytest.raises(ModelError, match=message):
        load_graph(model_of(m, y))


def test_a_weight_that_is_an_input_is_left_to_onnx_runtime():
    m = Sketch()
    inputs = m.input(2, 32), m.feed(random_bytes(m, 8, 1, 16)), m.random(8, 1)
    model = model_of(m, m.MatMulNBits(*inputs, K=32, N=8, block_size=32, **MICROSOFT))
    compiled = compile_program(prepare(load_graph(model), HOST), HOST)
    assert compiled.fallback_ops == ["MatMulNBits"]
    np.testing.assert_allclose(compiled.run(None, m.feeds), run_peer(model, m.feeds), rtol=1e-5)


def test_open_rows():
    m = Sketch()
    model = model_of(m, nbits(m, m.input(2, 3, 40), 40, 8))
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim, "bs", strict=False):
        axis.dim_param = name
    program = prepare(load_graph(model, open_axes=True), HOST)
    compiled = compile_program(program, HOST, fallback=False)
    for shape in [(1, 1), (3, 11), (2, 0)]:
        feeds = {"x0": m.random(*shape, 40)}
        np.testing.assert_allclose(compiled.run(None, feeds), run_peer(model, feeds), atol=1e-4)
