"""Operators on weights that are quantised in blocks: MatMulNBits and GatherBlockQuantized."""

import math

import numpy as np

from tunecli.graph.loading.microsoft.rewrites import Writer, rewrites
from tunecli.graph.nodes import TASK_DTYPES
from tunecli.graph.semantics.protos import DeclinedError
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.ops.blockwise import BlockWeight
from tunecli.ops.grouped_matmul import unpacked
from tunecli.ops.task import Array, Shape

INT8_ACCURACY = 4


@rewrites("MatMulNBits")
def _matmul(
    w: Writer,
    x: str,
    packed: str,
    scales: str,
    zero_points: str = "",
    groups: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> str:
    _check_sizes(w, bits, block_size, K=K, N=N)
    w.require(not weight_prepacked and w.dtype(x) in TASK_DTYPES and w.shape(x))
    w.equal(w.shape(x)[-1], K, f"an input whose last axis is K, which is {K}")
    blocks = -(-K // block_size)
    codes = unpacked(constant_input(w, packed, (N, blocks * block_size * bits // 8), "uint8"), bits)
    factors = constant_input(w, scales, (N, blocks), *TASK_DTYPES).T
    if not zero_points:
        zeros = np.array(1 << (bits - 1), np.uint8)
    elif w.dtype(zero_points) == "uint8":
        zeros = _packed_zero_points(w, zero_points, (N, blocks), bits).T
    else:
        zeros = constant_input(w, zero_points, (N, blocks), *TASK_DTYPES).T.astype(np.float32)
    if groups:
        owners = constant_input(w, groups, None, "int32").ravel()[:K]
        if len(owners) < K or not 0 <= owners.min() <= owners.max() < blocks:
            raise misfit(w.node, w.emitter.graph, f"g_idx must name a block for each of {K} rows")
        if not np.array_equal(owners, np.arange(K) // block_size):
            factors, zeros, block_size = factors[owners], zeros[owners] if zeros.ndim else zeros, 1
    weight = BlockWeight(codes[:, :K].T, factors, zeros, 8 if bits == 8 else 4, block_size)
    y = _product(w, w.cast(x, "float32"), weight, accuracy_level == INT8_ACCURACY)
    if bias:
        w.equal(w.shape(bias, 1)[0], N, f"a bias of {N} values")
    return w.add(w.cast(y, w.dtype(x)), bias)


def _product(w: Writer, x: str, weight: BlockWeight, rounds_input: bool) -> str:
    graph, like, rows = w.emitter.graph, w.node, w.shape(x)[:-1]
    found = weight.as_task(math.prod(rows), rounds_input)
    if found is None or 0 in rows:
        return w.emit("MatMul", x, graph.new_constant(like.inputs[1], weight.values("float32")))
    task, arrays = found
    inputs = (x, *(graph.new_constant(like.inputs[1], array) for array in arrays))
    return w.task(task, inputs, (*rows, task.n))


@rewrites("GatherBlockQuantized")
def _gather(
    w: Writer,
    data: str,
    indices: str,
    scales: str,
    zero_points: str = "",
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    """Gathers the codes with their scales and zero points, and dequantises only those."""
    given = constant_input(w, data, None, "uint8", "int4", "uint4")
    _check_sizes(w, bits, block_size)
    if not all(axis in range(-given.ndim, given.ndim) for axis in (gather_axis, quantize_axis)):
        raise misfit(w.node, w.emitter.graph, "an axis is out of range")
    gathered, axis = int(gather_axis) % given.ndim, int(quantize_axis) % given.ndim
    w.require(gathered != axis)
    is_packed = given.dtype == np.uint8
    codes = unpacked(given, bits) if is_packed else given.astype(np.int8)
    table = (*codes.shape[:axis], -(-codes.shape[axis] // block_size), *codes.shape[axis + 1 :])
    factors = constant_input(w, scales, table, *TASK_DTYPES)
    if not zero_points:
        zeros = np.full(table, is_packed << (bits - 1), codes.dtype)
    elif is_packed:
        zeros = _packed_zero_points(w, zero_points, table, bits)
    else:
        zeros = constant_input(w, zero_points, table, given.dtype.name).astype(np.int8)
    # As in ONNX Runtime, an index that is out of range gives zeros.
    limits = (w.number(limit, indices) for limit in (-table[gathered], table[gathered] - 1))
    nearest = w.emit("Clip", indices, *limits)
    tables = (w.emitter.graph.new_constant(data, array) for array in (codes, factors, zeros))
    picked = [w.emit("Gather", name, nearest, axis=gathered) for name in tables]
    axis += (len(w.shape(indices)) - 1) * (axis > gathered)
    y = w.emit("DequantizeLinear", *picked, axis=axis, block_size=block_size)
    shape = *w.shape(indices), *[1] * (given.ndim - gathered - 1)
    return w.emit("Where", w.reshape(w.emit("Equal", nearest, indices), *shape), y, w.number(0, y))


def _check_sizes(w: Writer, bits: int, block_size: int, **others: int) -> None:
    for name, size in {"bits": bits, "block_size": block_size, **others}.items():
        if not isinstance(size, int) or size < 1:
            raise misfit(w.node, w.emitter.graph, f"{name} must be a positive integer")
    if block_size < 16 or block_size.bit_count() > 1:
        raise misfit(w.node, w.emitter.graph, "block_size must be a power of two from 16")
    w.require(bits in (2, 4, 8))


def constant_input(w: Writer, value: str, shape: Shape | None, *dtypes: str) -> Array:
    """An input that must be a constant. Older files give the tables flat."""
    array = w.emitter.graph.constants.get(value)
    if array is None or not array.size or array.dtype.name not in dtypes:
        raise DeclinedError
    if shape is None:
        return array
    if array.size != math.prod(shape):
        raise misfit(w.node, w.emitter.graph, f"{value!r} must have {math.prod(shape)} values")
    return array.reshape(shape)


def _packed_zero_points(w: Writer, value: str, table: Shape, bits: int) -> Array:
    """Each row of them fills whole bytes."""
    packed = constant_input(w, value, (*table[:-1], -(-table[-1] * bits // 8)), "uint8")
    return unpacked(packed, bits)[..., : table[-1]]
