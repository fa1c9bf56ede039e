"""What a loop nest computes, in NumPy, with floats as float64."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tunecli.ops.nest import (
    OUTPUT,
    Apply,
    Checked,
    Constant,
    Function,
    Index,
    Load,
    Nest,
    Reduce,
    Reducer,
)
from tunecli.ops.special import erf, sigmoid
from tunecli.ops.task import Array


def divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in ONNX, where NumPy rounds them downwards."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# fmt: off
_FUNCTIONS: dict[Function, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": divide, "rem": np.fmod,
    "neg": np.negative, "abs": np.abs, "max": np.maximum, "min": np.minimum,
    "sqrt": np.sqrt, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "tanh": np.tanh, "erf": erf, "sigmoid": sigmoid, "sin": np.sin, "cos": np.cos,
    "atan": np.arctan, "pow": np.power, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "round_half": lambda x: x.astype(np.float16), "fma": lambda a, b, c: a * b + c,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shift_left": np.left_shift, "shift_right": np.right_shift,
    "floor_div": np.floor_divide, "floor_mod": np.mod,
    "less": np.less, "less_equal": np.less_equal, "equal": np.equal, "select": np.where,
    "cast": np.asarray, "clock": lambda x: x + time.perf_counter_ns(),
}
_REDUCERS: dict[Reducer, np.ufunc] = {
    "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "peak": np.fmax,
}
# fmt: on


def identity(function: Reducer, dtype: str) -> float | int:
    """A reduction's result over no elements."""
    if function in ("add", "mul"):
        return int(function == "mul")
    if dtype == "bool":
        return int(function == "min")
    if dtype.startswith("float"):
        return np.inf if function == "min" else -np.inf
    return np.iinfo(dtype).max if function == "min" else np.iinfo(dtype).min


def run_nest(
    nest: Nest,
    operands: Sequence[Array],
    output: Array,
    errors: Array | None = None,
    writes: Array | None = None,
) -> bool:
    """Stores a nest's values in `output`. Returns whether an index was out of range.

    `errors` has a relative error for each node, which is put on those of its floats that a float32
    cannot hold exactly. `writes` counts the stores to each element.
    """
    if 0 in nest.extents[: nest.rank]:
        return False
    grid = dict(enumerate(np.indices(nest.extents, np.int64, sparse=True)))
    fault = False
    with np.errstate(all="ignore"):
        for point in np.ndindex(*(nest.extents[axis] for axis in nest.ordered)):
            fixed = dict(zip(nest.ordered, map(np.array, point), strict=True))
            step = _Step(
                nest, {**grid, **fixed}, {**dict(enumerate(operands)), OUTPUT: output}, errors
            )
            index, value = np.broadcast_arrays(step.values[nest.index], step.values[nest.value])
            output[_not_negative(index)] = value
            if writes is not None:
                np.add.at(writes, index, 1)
            fault |= step.fault
    return fault


def _not_negative(index: Array) -> Array:
    """NumPy would count it from the end, and a kernel would leave its operand."""
    if index.min(initial=0) < 0:
        raise IndexError(f"index {index.min()} is out of bounds")
    return index


class _Step:
    """Every node's values, in arrays with one dimension for each axis."""

    def __init__(
        self,
        nest: Nest,
        axes: Mapping[int, Array],
        operands: Mapping[int, Array],
        errors: Array | None,
    ):
        self.nest, self.axes, self.operands = nest, axes, operands
        self.fault = False
        self.values: list[Array] = []
        for at, node in enumerate(nest.nodes):
            dtype = "float64" if node.dtype.startswith("float") else node.dtype
            value = np.asarray(self._evaluate(at)).astype(dtype, copy=False)
            if errors is not None and dtype == "float64":
                value = np.where(value == value.astype(np.float32), value, value * (1 + errors[at]))
            self.values.append(value.reshape(value.shape or (1,) * len(nest.extents)))

    def _evaluate(self, at: int) -> Any:
        node, values = self.nest.nodes[at], self.values
        match node:
            case Constant():
                return node.number
            case Index():
                strides = sum(self.axes[axis] * stride for axis, stride in node.strides)
                return node.offset + strides + sum(values[term] * by for term, by in node.terms)
            case Load():
                guard = True if node.guard is None else values[node.guard]
                source, index = self.operands[node.operand], np.where(guard, values[node.index], 0)
                # Only a guarded load can be from an empty operand.
                return source[_not_negative(index)] if source.size else np.zeros_like(index)
            case Checked():
                guard = True if node.guard is None else values[node.guard]
                inside = (values[node.index] >= 0) & (values[node.index] < node.limit)
                self.fault |= bool(np.any(guard & ~inside))
                return np.where(inside, values[node.index], 0)
            case Apply(function="bitcast", operands=(source,)):
                return values[source].astype(self.nest.nodes[source].dtype).view(node.dtype)
            case Apply(function="floor_div", operands=(left, size)) if isinstance(
                self.nest.nodes[size], Index
            ):
                # As in a kernel. An open size is zero only where the result is not used.
                return values[left] // np.maximum(values[size], 1)
            case Apply():
                return _FUNCTIONS[node.function](*(values[operand] for operand in node.operands))
            case Reduce():
                body = values[node.body]
                shape = np.broadcast_shapes(body.shape, *(self.axes[a].shape for a in node.axes))
                return _REDUCERS[node.function].reduce(
                    np.broadcast_to(body, shape),
                    axis=node.axes,
                    keepdims=True,
                    initial=identity(node.function, node.dtype),
                )
