"""DFT as a matmul and STFT as a convolution, so that they are fused and tuned like them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tunecli.graph.loading.emitter import Emitter, reshape
from tunecli.graph.nodes import Graph, Node
from tunecli.graph.semantics.shape_inference import misfit
from tunecli.ops.task import Array

_LONGEST = 4096
"""Beyond this the basis is large, and the fallback's FFT is much less work."""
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
    if length is None or not 0 < length <= _LONGEST or not 0 < size <= _LONGEST:
        return None
    if onesided and not inverse and shape[-1] == 2:
        raise misfit(node, graph, "a one-sided transform needs a real input")
    transform = ((np.fft.fft, np.fft.rfft), (np.fft.ifft, np.fft.irfft))[bool(inverse)][
        bool(onesided)
    ]
    basis = _basis(partial(transform, n=length), size, shape[-1])
    others = [at for at in range(len(shape) - 1) if at != axis]
    order = (*others, axis, len(shape) - 1)
    leading = [shape[at] for at in others]
    rows = emitter.emit(node, "Transpose", x, perm=order)
    rows = reshape(emitter, node, rows, math.prod(leading), size * shape[-1])
    weight = emitter.constant(basis.reshape(size * shape[-1], -1), graph.types[x].dtype)
    y = reshape(
        emitter, node, emitter.emit(node, "MatMul", rows, weight), *leading, *basis.shape[2:]
    )
    return [emitter.emit(node, "Transpose", y, perm=tuple(np.argsort(order).tolist()))]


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
