"""Finding `softmax(scale * q @ k + mask) @ v` in each exporter's spelling, from its last MatMul."""

import math
from dataclasses import dataclass

from tunecli.graph.nodes import TASK_DTYPES, Node
from tunecli.graph.passes.algebra import scaling
from tunecli.graph.passes.editor import Editor
from tunecli.ops.attention import NEGLIGIBLE

# Adding a score to this leaves it as it is in float32, so selecting it is the same as adding it.
ABSORBING = -1e30

_MOST_STEPS = 12
_FLOATS = (*TASK_DTYPES, "bfloat16")


@dataclass(frozen=True)
class ScoreNode:
    """A node between the product and the softmax, and which of its inputs are the scores."""

    node: Node
    scores: str


@dataclass(frozen=True)
class Match:
    product: Node
    steps: tuple[ScoreNode, ...]
    """In running order."""
    guards_nan: bool
    """Weights that are NaN, as a wholly masked row's are, become zero."""
    zeroed_rows: Node | None
    """A Where that zeroes whole rows of the weights."""
    sinks: str
    """A last column of the scores, whose weight is then cut off. Empty if there is none."""

    @property
    def has_plain_softmax(self) -> bool:
        return not self.sinks and not any(step.node.is_a("Tanh") for step in self.steps)


def match_attention(editor: Editor, last: Node) -> Match | None:
    if not last.is_a("MatMul") or min(len(editor.shape(name)) for name in last.inputs) < 2:
        return None
    weights = _unwrapped(editor, last.inputs[0])
    guards_nan, zeroed_rows = False, None
    guard = editor.sole_producer(weights, "Where")
    if (
        guard
        and editor.scalar(guard.inputs[1]) == 0
        and _keeps_size(editor, guard, guard.inputs[2])
    ):
        condition, _, weights = guard.inputs
        test = editor.sole_producer(condition, "IsNaN")
        guards_nan = test is not None and test.inputs[0] == weights
        if not guards_nan and editor.shape(condition)[-1:] == (1,):
            zeroed_rows = guard
        elif not guards_nan:
            return None
    if editor.uses(weights) != 1 + guards_nan:
        return None
    if wrapper := _wrapper(editor, editor.source(weights)):
        weights = _unwrapped(editor, wrapper)
        if editor.uses(weights) != 1:
            return None
    cut = editor.producer(weights, "Slice")
    softmax = editor.producer(cut.inputs[0] if cut else weights, "Softmax")
    if softmax is None or not _is_along_keys(editor, softmax):
        return None
    scores, sinks = softmax.inputs[0], ""
    if cut:
        join = editor.sole_producer(scores, "Concat")
        is_private = editor.uses(softmax.output) == 1 and not guards_nan
        if join is None or not is_private or not _adds_column(editor, join, cut):
            return None
        scores, sinks = join.inputs
    path = _path_to_product(editor, scores, _MOST_STEPS)
    if path is None or not _masks_are_additive(editor, *path) or not _caps_first(editor, path[1]):
        return None
    return Match(*path, guards_nan, zeroed_rows, sinks)


def _is_along_keys(editor: Editor, node: Node) -> bool:
    return node.attributes["axis"] in (-1, len(editor.shape(node.output)) - 1)


def _adds_column(editor: Editor, join: Node, cut: Node) -> bool:
    """Whether the Concat adds one last column, and the Slice takes just that off."""
    if len(join.inputs) != 2 or not _is_along_keys(editor, join):
        return False
    scores, column = map(editor.shape, join.inputs)
    starts, steps = editor.array(cut.inputs[1]), editor.array(cut.input(4))
    is_start = starts is not None and not starts.any()
    is_start &= not cut.input(4) or (steps is not None and bool((steps == 1).all()))
    return is_start and column[-1] == 1 and editor.shape(cut.output) == scores


def _caps_first(editor: Editor, steps: tuple[ScoreNode, ...]) -> bool:
    """Whether any Tanh comes before all masks, alone, and is not then multiplied by zero."""
    kinds = [step.node.op_type for step in steps if step.node.is_a("Add", "Where", "Tanh")]
    factors = (scaling(editor, step.node) for step in steps)
    vanishes = any(scaled and scaled[1] == 0 for scaled in factors)
    return "Tanh" not in kinds[1:] and not (vanishes and "Tanh" in kinds)


def fill_of(editor: Editor, step: ScoreNode) -> float | None:
    """The number that a Where step puts in place of a score."""
    _, first, second = step.node.inputs
    return editor.scalar(second if first == step.scores else first)


def _keeps_size(editor: Editor, node: Node, value: str) -> bool:
    return editor.shape(value) == editor.shape(node.output)


def _wrapper(editor: Editor, node: Node | None) -> str | None:
    """The input of a node that changes only the precision or how the matrices are stacked."""
    if node is None:
        return None
    if node.is_a("Cast") and editor.dtype(node.inputs[0]) in _FLOATS:
        return node.inputs[0] if editor.dtype(node.output) in _FLOATS else None
    if node.is_a("Reshape") and editor.shape(node.inputs[0])[-2:] == editor.shape(node.output)[-2:]:
        return node.inputs[0]
    return None


def _unwrapped(editor: Editor, value: str) -> str:
    while editor.uses(value) == 1 and (inner := _wrapper(editor, editor.source(value))):
        value = inner
    return value


def _path_to_product(
    editor: Editor, value: str, budget: int
) -> tuple[Node, tuple[ScoreNode, ...]] | None:
    node = editor.source(value)
    if node is None or editor.uses(value) != 1 or not budget:
        return None
    if node.is_a("MatMul"):
        return (node, ()) if min(len(editor.shape(name)) for name in node.inputs) >= 2 else None
    candidates: tuple[str, ...] = ()
    if inner := _wrapper(editor, node):
        candidates = (inner,)
    elif node.is_a("Tanh"):
        candidates = node.inputs
    elif node.is_a("Add", "Where"):
        candidates = tuple(name for name in node.inputs[-2:] if _keeps_size(editor, node, name))
    elif (scaled := scaling(editor, node)) and _keeps_size(editor, node, scaled[0]):
        candidates = (scaled[0],)
    for scores in candidates:
        if path := _path_to_product(editor, scores, budget - 1):
            return path[0], (*path[1], ScoreNode(node, scores))
    return None


def _masks_are_additive(editor: Editor, product: Node, steps: tuple[ScoreNode, ...]) -> bool:
    """Whether the steps' masks can be restated as one term, of the product's type, to add."""
    masks = [step for step in steps if step.node.is_a("Add", "Where")]
    if any(editor.dtype(step.scores) != editor.dtype(product.output) for step in masks):
        return False
    scale = 1.0
    for step in reversed(steps):
        if scaled := scaling(editor, step.node):
            scale *= scaled[1]
        elif step.node.is_a("Where"):
            fill = fill_of(editor, step)
            if fill is None or math.isnan(fill) or scale <= 0:
                return False
            if editor.dtype(step.scores) != "float32" and math.isfinite(fill):
                return False
            if fill * scale > (NEGLIGIBLE if len(masks) == 1 else ABSORBING):
                return False
    return True
