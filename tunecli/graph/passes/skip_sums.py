"""Keep a float16 model's residual stream in float16, so that a matmul's epilogue can add to it.

A skip norm sums in float32, because a sum that overflows float16 still has a norm. That gains
nothing where the model goes on from the float16 sum, which would then be infinite.
"""

from tunecli.graph.nodes import Graph, Node
from tunecli.graph.passes.editor import Editor, rewrite

_SKIP_NORMS = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}


def narrow_skip_sums(graph: Graph) -> None:
    read = {name for node in graph.nodes for name in node.reads}
    casts = {
        node.output: node.inputs[0]
        for node in graph.nodes
        if node.is_a("Cast")
        and _SKIP_NORMS.intersection(node.op_types)
        and graph.types[node.output].dtype == "float16"
    }
    carried = {wide for narrow, wide in casts.items() if narrow in read}

    def narrow_sum(editor: Editor, wide: str) -> str | None:
        total = editor.producer(wide, "Add") if wide in carried else None
        terms = [editor.producer(term, "Cast") for term in total.inputs] if total else [None]
        halves = [term.inputs[0] for term in terms if term]
        return editor.elementwise("Add", *halves) if len(halves) == len(terms) else None

    def rule(editor: Editor, node: Node) -> str | None:
        if node.output not in casts:
            return None
        norm = editor.producer(node.inputs[0], "LayerNormalization", "RMSNormalization")
        if norm is None:
            return narrow_sum(editor, node.inputs[0])
        if (total := narrow_sum(editor, norm.inputs[0])) is None:
            return None
        parameters = (editor.cast(name, "float16") for name in norm.inputs[1:] if name)
        inputs, result = (total, *parameters), graph.types[node.output]
        return editor.emit(norm.op_type, inputs, result, **norm.attributes)

    rewrite(graph, rule)
