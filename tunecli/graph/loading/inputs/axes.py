"""The axes of a model's inputs as exporters write them: fixed, named, unnamed or expressions."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import TypeAlias

from onnx import ValueInfoProto

from tunecli.sizes import maximum, minimum

Declared: TypeAlias = tuple[int | str | None, ...] | None
"""An input's axes as the model has them: fixed, named or unknown. None if even the rank is."""

# Exporters write these on every open axis, with no thought of the axes being equal.
_PLACEHOLDERS = ("?", "-1", "*", "none", "null", "unk", "unknown", "dynamic")
_LENGTH = re.compile("seq|len|time|step|frame|token|node|point|height|^t$", re.IGNORECASE)
_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def declared_axes(value: ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or None
        for axis in tensor.shape.dim
    )


def named_axes(name: str, axes: Declared) -> tuple[int | str, ...] | None:
    """An input's axes, each open one under a name. One with none of its own is `INPUT:AXIS`.

    A name that comes twice in one input, as for height and width, is the first axis's own.
    """
    if axes is None:
        return None

    def own(at: int, axis: int | str | None) -> int | str:
        if isinstance(axis, int):
            return axis
        if axis is None or axis.lower() in _PLACEHOLDERS or axis in axes[:at]:
            return f"{name}:{at}"
        return axis

    return tuple(own(at, axis) for at, axis in enumerate(axes))


def batch_axes(inputs: Mapping[str, tuple[int | str, ...] | None]) -> set[str]:
    """Those of the inputs' `named_axes` that count independent items.

    They are the axes whose names say so. If there are none, they are those that come first in an
    input with several axes, come nowhere else, and are not named as a length.
    """
    shapes = [axes for axes in inputs.values() if axes]
    names = {axis for axes in shapes for axis in axes if isinstance(axis, str)}
    if named := {name for name in names if "batch" in name.lower() and ":" not in name}:
        return named
    leading = {axes[0] for axes in shapes if len(axes) > 1}
    leading -= {axis for axes in shapes for axis in axes[1:]}
    return {name for name in names & leading if ":" in name or not _LENGTH.search(name)}


def evaluate_name(name: str, sizes: Mapping[str, int]) -> int | None:
    """The size of an axis whose name is an expression of the other names, if it is one."""
    if name.isidentifier() or len(name) > _LONGEST_EXPRESSION:
        return None
    try:
        tree = ast.parse(name.strip(), mode="eval").body
        named = any(isinstance(node, ast.Name) for node in ast.walk(tree))
        return _evaluate(tree, sizes) if named else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def is_one_step(name: str) -> bool:
    """Whether it is `past... + 1`, which exporters write on a decoder's mask for any step."""
    past, _, step = name.replace(" ", "").rpartition("+")
    return past.startswith("past") and step == "1"


def spell(axes: tuple[int | str | None, ...]) -> str:
    return f"[{', '.join('?' if axis is None else str(axis) for axis in axes)}]"


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Name(id=name):
            return sizes[name]
        case ast.Constant(value=int(number)):
            return int(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand, sizes)
        case ast.BinOp(left, function, right) if type(function) in _OPERATORS:
            return _OPERATORS[type(function)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.Call(ast.Name(id="floor"), [ast.BinOp(left, ast.Div(), right)]):
            return _evaluate(left, sizes) // _evaluate(right, sizes)
        case ast.Call(ast.Name(id="Max" | "max" | "Min" | "min" as name), [left, right]):
            pick = maximum if name.lower() == "max" else minimum
            return pick(_evaluate(left, sizes), _evaluate(right, sizes))
    raise ValueError("not an expression of sizes")
