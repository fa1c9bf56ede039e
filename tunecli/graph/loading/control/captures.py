"""Making the subgraphs of a node stand alone, for the fallback."""

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from tunecli.graph.semantics.tensors import TensorReader, node_tensors


def self_contained(
    proto: NodeProto,
    opsets: Mapping[str, int],
    functions: Iterable[FunctionProto],
    reader: TensorReader,
) -> NodeProto:
    """A copy of the node that needs no function and no data file."""
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    model = helper.make_model(
        GraphProto(node=[proto]), opset_imports=imports, functions=list(functions)
    )
    if model.functions:
        model = inliner.inline_local_functions(model)
    for tensor in node_tensors(model.graph.node):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))
    return model.graph.node[0]
