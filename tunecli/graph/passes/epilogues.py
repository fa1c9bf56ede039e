"""Fuse into a task what follows it: batch norm and other constants, a residual, an activation."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.algebra import either_order, is_subnormal
from tunecli.graph.passes.editor import Editor, rewrite
from tunecli.graph.passes.epilogue_site import Site
from tunecli.graph.semantics.tensors import stored
from tunecli.ops.conv import Conv
from tunecli.ops.epilogue import Activation
from tunecli.ops.matmul import BatchMatmul
from tunecli.ops.task import Array

_PLAIN: dict[str, Activation] = {
    "HardSwish": "hard_swish",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_GELUS: dict[str, Activation] = {"none": "gelu", "tanh": "gelu_tanh"}
_STEEP_AT_ZERO = {"Div": 1, "Log": 0, "Reciprocal": 0}
"""With the position of that input."""


def fuse_epilogues(graph: Graph) -> None:
    steep = {
        node.inputs[_STEEP_AT_ZERO[node.op_type]]
        for node in graph.nodes
        if node.is_a(*_STEEP_AT_ZERO)
    }
    rewrite(graph, partial(_fused, steep))


def _fused(steep: set[str], editor: Editor, node: Node) -> str | None:
    if editor.exact and not _rounds_alike(editor, node):
        return None
    # A task would flush a subnormal, such as one that is added to keep a log finite.
    if node.output in steep and editor.graph.constants.keys().isdisjoint(node.inputs):
        return None
    if node.is_a("Add", "Sub", "Mul", "Div"):
        for value, other in either_order(node):
            site = _site(editor, node, value)
            if site and (result := _arithmetic(site, node, other)):
                return result
    elif node.is_a("BatchNormalization"):
        site = _site(editor, node, node.inputs[0])
        return _batch_norm(site, node) if site else None
    elif activation := _activation(editor, node):
        site = _site(editor, node, node.inputs[0])
        if site and _is_linear(site):
            kind, parameters = activation
            return site.rebuilt(
                node, replace(site.task.epilogue, activation=kind, parameters=parameters)
            )
    return None


def _rounds_alike(editor: Editor, node: Node) -> bool:
    """Whether an epilogue gives the very bits that the node would."""
    is_residual = node.is_a("Add") and editor.graph.constants.keys().isdisjoint(node.inputs)
    in_steps = is_residual or node.is_a("Relu", "Clip", "LeakyRelu")
    return in_steps and editor.dtype(node.output) == "float32"


def _is_linear(site: Site) -> bool:
    """Whether the task ends in a sum, to which a bias or an activation can still be added."""
    return site.task.epilogue.activation == "none" and site.task.epilogue.residual != "times"


def _site(editor: Editor, node: Node, value: str) -> Site | None:
    alike = editor.graph.types[value] == editor.graph.types[node.output]
    return Site.behind(editor, value) if alike else None


def _arithmetic(site: Site, node: Node, other: str) -> str | None:
    editor, epilogue = site.editor, site.task.epilogue
    if (array := editor.array(other)) is not None:
        if node.is_a("Add", "Sub"):
            return _affine(site, node, None, array if node.is_a("Add") else -array)
        with np.errstate(all="ignore"):
            return _affine(
                site,
                node,
                array if node.is_a("Mul") else 1 / stored(array).astype(np.float64),
                None,
            )
    if (
        not node.is_a("Add", "Mul")
        or epilogue.residual != "none"
        or editor.shape(other) != editor.shape(node.output)
    ):
        return None
    if (residual := site.before_views(other)) is None:
        return None
    fused = replace(epilogue, residual="before" if epilogue.activation == "none" else "after")
    if node.is_a("Mul"):
        fused = replace(epilogue, residual="times")
    return site.rebuilt(node, fused, residual=residual)


def _batch_norm(site: Site, node: Node) -> str | None:
    graph = site.editor.graph
    shape = graph.shape(node.output)
    if node.attributes["training_mode"] or not all(
        name in graph.constants and graph.shape(name) == shape[1:2] for name in node.inputs[1:]
    ):
        return None
    gain, bias, mean, variance = (
        graph.constants[name].astype(np.float64).reshape(-1, *(1,) * (len(shape) - 2))
        for name in node.inputs[1:]
    )
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attributes["epsilon"])
        return _affine(site, node, scale, bias - mean * scale)


def _affine(site: Site, node: Node, scale: Array | None, shift: Array | None) -> str | None:
    """The site's value times `scale` plus `shift`, by way of its weight and bias."""
    editor, task, operands = site.editor, site.task, site.operands
    if not _is_linear(site):
        return None
    if scale is not None and (isinstance(task, BatchMatmul) or task.epilogue.residual != "none"):
        return None
    if scale is not None and task.widens:
        return None
    arrays = {"bias": editor.graph.constants[operands["bias"]]} if task.epilogue.bias else {}
    with np.errstate(all="ignore"):
        if scale is not None:
            if (factor := site.per_channel(scale)) is None:
                return None
            arrays = {name: bias * factor for name, bias in arrays.items()}
            scaled = next(name for name in ("scale", "scales", "weight") if name in operands)
            weight = editor.graph.constants[operands[scaled]]
            along = (-1, *(1,) * (weight.ndim - 1)) if isinstance(task, Conv) else (-1,)
            arrays[scaled] = weight * factor.reshape(along).astype(np.float32)
            # Subnormal weights have few digits, though their products with large inputs have all.
            if is_subnormal(arrays[scaled], task.dtype):
                return None
        if shift is not None:
            if (term := site.per_channel(shift)) is None or is_subnormal(term):
                return None
            arrays["bias"] = term + arrays.get("bias", 0)
        arrays = {name: array.astype(task.dtype, copy=False) for name, array in arrays.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        return None
    constants = {name: editor.constant(array, task.dtype) for name, array in arrays.items()}
    return site.rebuilt(node, replace(task.epilogue, bias="bias" in arrays), **constants)


def _activation(editor: Editor, node: Node) -> tuple[Activation, tuple[float, ...]] | None:
    if node.domain:
        return None
    attributes = node.attributes
    found: tuple[Activation, tuple[float, ...]] | None = None
    match node.op_type:
        case name if name in _PLAIN:
            found = _PLAIN[name], ()
        case "Gelu" if attributes["approximate"] in _GELUS:
            found = _GELUS[attributes["approximate"]], ()
        case "Swish":
            found = "silu", () if attributes["alpha"] == 1 else (attributes["alpha"],)
        case "LeakyRelu":
            found = "leaky_relu", (attributes["alpha"],)
        case "PRelu" if (slope := editor.scalar(node.inputs[1])) is not None:
            found = "leaky_relu", (slope,)
        case "HardSigmoid":
            found = "hard_sigmoid", (attributes["alpha"], attributes["beta"])
        case "Clip":
            found = _clip(editor, node)
    usable = found and all(math.isfinite(value) and not is_subnormal(value) for value in found[1])
    return found if usable else None


def _clip(editor: Editor, node: Node) -> tuple[Activation, tuple[float, ...]] | None:
    """A bound that is left out is the type's largest number."""
    largest = float(np.finfo(np.float32).max)
    low = editor.scalar(node.inputs[1]) if node.input(1) else -largest
    high = editor.scalar(node.inputs[2]) if node.input(2) else largest
    if low is None or high is None:
        return None
    return ("relu", ()) if (low, high) == (0, math.inf) else ("clip", (low, high))
