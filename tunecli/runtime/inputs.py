"""A model's inputs and outputs: how they are described and checked."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunecli.artifact.bytecode import condition_text, lone_symbol, range_text
from tunecli.artifact.plan import OPAQUE, Fallback, HostBuffer, Plan
from tunecli.errors import InputError, MissingInputError, SizeError, UnsupportedError
from tunecli.ops.task import Array, numpy_type
from tunecli.sizes import Size, Symbol, Symbolic, substitute, symbols_in
from tunecli.suggestions import suggestion

_ONNX_NAMES = {"float32": "float", "float64": "double", OPAQUE: "string"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output, with the attributes of onnxruntime's `NodeArg`."""

    name: str
    shape: list[int | str] | None
    """An open axis has its name. None where not even the rank is known."""
    dtype: str
    """NumPy's name."""

    @classmethod
    def of(cls, name: str, buffer: HostBuffer, declared: Any = None) -> "TensorInfo":
        """`declared` is the axes as the ONNX file has them, whose names are preferred."""
        if buffer.shape is None:
            return cls(name, None, buffer.dtype)
        names = dict(enumerate(declared or ()))
        shape: list[int | str] = [
            (names[axis] if isinstance(names.get(axis), str) else str(size))
            if isinstance(size, Symbolic)
            else size
            for axis, size in enumerate(buffer.shape)
        ]
        return cls(name, shape, buffer.dtype)

    @property
    def type(self) -> str:
        """As ONNX spells it: `tensor(float)`."""
        return f"tensor({_ONNX_NAMES.get(self.dtype, self.dtype.replace('_', ''))})"


def conform(name: str, value: Any, buffer: HostBuffer) -> Any:
    """An input as a dense array that a kernel can read. Only its layout is ever converted."""
    if buffer.dtype == OPAQUE:
        return value
    dtype = numpy_type(buffer.dtype)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array ({error}); pass a NumPy array") from error
    # Python's own numbers have no dtype to hold the caller to.
    if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        array = _from_python(array, dtype)
    if array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"input {name!r} has dtype {array.dtype} but the model takes {buffer.dtype}; "
            f"convert it with .astype({buffer.dtype!r})"
        )
    # Generated code knows a dtype by its identity, which unpickling does not keep.
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"]).view(dtype)


def bind_inputs(plan: Plan, inputs: Mapping[str, Any]) -> dict[str, int]:
    """The symbols' values, by name. Of each input it needs only `shape`."""
    sizes: dict[str, int] = {}
    others: list[tuple[str, int, Size, int]] = []
    for name in plan.inputs:
        buffer = plan.buffers[name]
        if buffer.shape is None or buffer.dtype == OPAQUE:
            continue
        shape, wanted = inputs[name].shape, buffer.shape
        if len(shape) != len(wanted) or any(
            isinstance(size, int) and size != given
            for size, given in zip(wanted, shape, strict=True)
        ):
            raise (SizeError if len(wanted) in (0, len(shape)) else InputError)(
                f"input {name!r} has shape {list(shape)} but the model was compiled for "
                f"{list(wanted)}; reshape it, or compile again with {_flag_for(plan, name, shape)}"
            )
        for axis, (size, given) in enumerate(zip(wanted, shape, strict=True)):
            if (symbol := lone_symbol(size)) and symbol.name not in sizes:
                if not symbol.least <= given <= symbol.most:
                    raise (SizeError if given < symbol.least else InputError)(
                        f"axis {axis} of input {name!r} ({symbol}) is {given} but the model takes "
                        f"{range_text(symbol)}; pass such a size, or compile again with --dim"
                    )
                sizes[symbol.name] = given
            elif isinstance(size, Symbolic):
                others.append((name, axis, size, given))
    for name, axis, size, given in others:
        if given != (expected := substitute(size, sizes)):
            raise SizeError(
                f"axis {axis} of input {name!r} ({size}) is {given} but must be {expected}, since "
                f"{_origins(plan, symbols_in(size), sizes)}; pass inputs that agree"
            )
    for condition in plan.conditions:
        left, right = substitute((condition.left, condition.right), sizes)
        if left > right or (left < right and condition.relation == "=="):
            raise SizeError(
                f"{condition_text(condition)}, but {_origins(plan, symbols_in(condition), sizes)}; "
                "pass other sizes"
            )
    return sizes


def _flag_for(plan: Plan, name: str, shape: tuple[int, ...]) -> str:
    """What makes a model take this shape: `--dim` for an axis that the ONNX file leaves open."""
    declared = plan.description.get("axes", {}).get(name) or ()
    compiled = plan.buffers[name].shape or ()
    if len(declared) == len(compiled) == len(shape):
        for at, (axis, size, given) in enumerate(zip(declared, compiled, shape, strict=True)):
            if isinstance(size, int) and size != given and not isinstance(axis, int):
                label = axis if axis and declared.index(axis) == at else f"{name}:{at}"
                return f"--dim {shlex.quote(f'{label}={given}')}, or with a range of sizes"
    return "--input-shapes"


def bind_results(
    plan: Plan, step: Fallback, arrays: Mapping[str, Any], sizes: dict[str, int]
) -> None:
    """Add the symbols that a fallback's outputs set. Kernels will trust their shapes."""
    buffers = {name: plan.buffers[name] for name in step.outputs}
    shapes = {name: one.shape for name, one in buffers.items() if one.shape and one.dtype != OPAQUE}
    for name, shape in shapes.items():
        for size, given in zip(shape, arrays[name].shape, strict=False):
            if (symbol := lone_symbol(size)) and symbol.least <= given <= symbol.most:
                sizes.setdefault(symbol.name, given)
    for name, shape in shapes.items():
        if arrays[name].shape != (expected := substitute(shape, sizes)):
            raise UnsupportedError(
                f"node {step.label!r} gave shape {list(arrays[name].shape)} where the model's "
                f"types promise {list(expected)}; check the shapes that the model declares"
            )


def too_large(plan: Plan, sizes: Mapping[str, int]) -> InputError:
    worked_out = [one for stage in plan.stages for one in stage.sets if one.name in sizes]
    largest = sorted(worked_out, key=lambda one: sizes[one.name])[-1:]
    found = _origins(plan, (*plan.symbols, *largest), sizes)
    return InputError(
        f"the run needs more memory than this process may have{found and f' when {found}'}; "
        "pass smaller inputs, or use a larger machine"
    )


def _origins(plan: Plan, symbols: Iterable[Symbol], sizes: Mapping[str, int]) -> str:
    """The symbols' values, each with the axis that it came from."""
    axes: dict[str, str] = {}
    for name in plan.inputs:
        for axis, size in enumerate(plan.buffers[name].shape or ()):
            if symbol := lone_symbol(size):
                axes.setdefault(symbol.name, f" (axis {axis} of {name!r})")
    return " and ".join(f"{one} is {sizes[one.name]}{axes.get(one.name, '')}" for one in symbols)


def _from_python(array: Array, dtype: np.dtype[Any]) -> Array:
    """Numbers in the model's dtype, unless that would change an integer or a truth value."""
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and dtype.kind in "biu"):
        return array if array.size else array.astype(dtype)
    converted = array.astype(dtype)
    return converted if dtype.kind not in "biu" or np.array_equal(converted, array) else array


def wrong_inputs(given: Iterable[object], expected: tuple[str, ...]) -> InputError:
    names = list(given)
    for name in names:
        if name not in expected:
            return unknown_name("input", name, expected)
    missing = ", ".join(repr(name) for name in expected if name not in names)
    return MissingInputError(f"no array was given for {missing}; {_listing('input', expected)}")


def unknown_name(role: str, name: object, expected: Iterable[str]) -> InputError:
    hint = suggestion(str(name), list(expected), " (did you mean {!r}?)")
    return InputError(f"the model has no {role} {name!r}{hint}; {_listing(role, expected)}")


def _listing(role: str, names: Iterable[str]) -> str:
    return f"its {role}s are {', '.join(map(repr, names)) or 'none'}"
