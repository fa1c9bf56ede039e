"""DFT as matmuls and STFT as a convolution, so that they are fused and tuned like them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tunecli.graph.loading.emitter import Emitter, reshape
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.ops.task import Array

_LONGEST = 4096
"""Of one basis. Beyond this it is large, and the fallback's FFT is much less work."""
_SHORTEST_SPLIT, _LEAST_FACTOR = 192, 6
_ROUNDING = 1e-12


def expand_spectrum(node: Node, emitter: Emitter) -> list[str] | None:
    """The output of a DFT or STFT whose lengths are known, or None for any other node."""
    if not node.is_a("DFT", "STFT"):
        return None
    shape = emitter.graph.shape(node.inputs[0])
    if shape and not isinstance(shape[-1], int):
        return None
    if len(shape) < 2 or shape[-1] not in (1, 2):
        raise misfit(node, emitter.graph, "its last axis must hold one real or complex number")
    return _dft(node, emitter) if node.is_a("DFT") else _stft(node, emitter)


def _number(node: Node, graph: Graph, position: int, default: int | None) -> int | None:
    if not node.input(position):
        return default if isinstance(default, int) else None
    array = graph.constants.get(node.inputs[position])
    return int(array.item()) if array is not None and array.size == 1 else None


def _basis(transform: Callable[[Array], Array], length: int, parts: int) -> Array:
    """`[input, its part, output, its part]`. What is zero on paper is zero, as phases need."""
    results = np.stack([transform(np.eye(length) * unit) for unit in (1, 1j)[:parts]], 1)
    is_complex = results.dtype.kind == "c"
    basis = np.stack([results.real, results.imag], -1) if is_complex else results[..., None]
    return np.where(np.abs(basis) < _ROUNDING, 0, basis)


def _dft(node: Node, emitter: Emitter) -> list[str] | None:
    graph, x = emitter.graph, node.inputs[0]
    shape, axis = graph.shape(x), _number(node, graph, 2, -2)
    if axis is None or not isinstance(size := shape[axis], int):
        return None
    axis %= len(shape)
    inverse, onesided = node.attributes["inverse"], node.attributes["onesided"]
    length = _number(node, graph, 1, 2 * (size - 1) if inverse and onesided else size)
    if length is None or min(length, size) < 1:
        return None
    factors = _factors(length) if length == size and not (inverse and onesided) else None
    if max(factors or (length, size)) > _LONGEST:
        return None
    if onesided and not inverse and shape[-1] == 2:
        raise misfit(node, graph, "a one-sided transform needs a real input")
    others = [at for at in range(len(shape) - 1) if at != axis]
    order = (*others, axis, len(shape) - 1)
    leading = [shape[at] for at in others]
    rows = emitter.emit(node, "Transpose", x, perm=order)
    if factors:
        y = reshape(emitter, node, _cooley_tukey(node, emitter, rows, *factors), *leading, size, 2)
        if onesided:
            limits = (emitter.constant(np.array([n]), "int64") for n in (0, size // 2 + 1, -2))
            y = emitter.emit(node, "Slice", y, *limits)
    else:
        pair = (np.fft.ifft, np.fft.irfft) if inverse else (np.fft.fft, np.fft.rfft)
        basis = _basis(partial(pair[bool(onesided)], n=length), size, shape[-1])
        y = reshape(
            emitter, node, _transformed(node, emitter, rows, basis), *leading, *basis.shape[2:]
        )
    return [emitter.emit(node, "Transpose", y, perm=tuple(np.argsort(order).tolist()))]


def _transformed(node: Node, emitter: Emitter, x: str, basis: Array) -> str:
    """The basis's first two axes take `x`'s last two. The result is a matrix."""
    graph, inner = emitter.graph, math.prod(basis.shape[:2])
    rows = reshape(emitter, node, x, math.prod(graph.shape(x)[:-2]), inner)
    weight = emitter.constant(basis.reshape(inner, -1), graph.types[x].dtype)
    return emitter.emit(node, "MatMul", rows, weight)


def _factors(length: int) -> tuple[int, int] | None:
    """The two most even factors of a length, where they save enough work."""
    # With an even second factor, the Nyquist bin of a real signal is exactly real.
    firsts = range(math.isqrt(length), _LEAST_FACTOR - 1, -1) if length >= _SHORTEST_SPLIT else ()
    fitting = (n for n in firsts if length % n == 0 and (length // n) % 2 == length % 2)
    return next(((first, length // first) for first in fitting), None)


def _cooley_tukey(node: Node, emitter: Emitter, x: str, first: int, second: int) -> str:
    """One step of the FFT: short transforms down the columns of a signal, and along its rows."""
    emit, dtype = partial(emitter.emit, node), emitter.graph.types[x].dtype
    *leading, _, parts = emitter.graph.shape(x)
    count, inverse = math.prod(leading), node.attributes["inverse"]
    transform = np.fft.ifft if inverse else np.fft.fft
    x = reshape(emitter, node, x, count, first, second, parts)
    columns = emit("Transpose", x, perm=(0, 2, 1, 3))
    y = _transformed(node, emitter, columns, _basis(transform, first, parts).swapaxes(2, 3))
    y = reshape(emitter, node, y, count, second, 2, first)
    angles = 2 * np.pi / (first * second) * np.outer(range(second), range(first))[:, None]
    signs = np.array([[-1], [1]] if inverse else [[1], [-1]])
    ends = (emitter.constant(np.array([n]), "int64") for n in (1, -3, 2, -1))
    turned = emit("Mul", emit("Slice", y, *ends), emitter.constant(np.sin(angles) * signs, dtype))
    y = emit("Add", emit("Mul", y, emitter.constant(np.cos(angles), dtype)), turned)
    y = _transformed(
        node, emitter, emit("Transpose", y, perm=(0, 3, 1, 2)), _basis(transform, second, 2)
    )
    return emit("Transpose", reshape(emitter, node, y, count, first, second, 2), perm=(0, 2, 1, 3))


def _stft(node: Node, emitter: Emitter) -> list[str] | None:
    graph, x, window = emitter.graph, node.inputs[0], node.input(2)
    emit, shape = partial(emitter.emit, node), graph.shape(x)
    step = _number(node, graph, 1, None)
    length = _number(node, graph, 3, None) if not window else graph.size(window)
    if step is None or not isinstance(length, int) or length > _LONGEST:
        return None
    if len(shape) != 3 or step < 1 or length < 1:
        raise misfit(node, graph, "it needs a batch of signals, and a positive step and length")
    bins = length // 2 + 1 if node.attributes["onesided"] else length
    basis = _basis(np.fft.fft, length, shape[2])[:, :, :bins].reshape(length, shape[2], 2 * bins)
    weight = emitter.constant(basis.T, graph.types[x].dtype)
    weight = emit("Mul", weight, window) if window else weight
    y = emit("Conv", emit("Transpose", x, perm=(0, 2, 1)), weight, strides=(step,))
    frames = graph.shape(y)[2]
    return [reshape(emitter, node, emit("Transpose", y, perm=(0, 2, 1)), shape[0], frames, bins, 2)]
