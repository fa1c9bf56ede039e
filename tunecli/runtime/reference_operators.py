"""What ONNX's reference evaluator may run. It is silently wrong for many other operators.

`tests/graph/test_sweep.py` holds each of these to ONNX Runtime's answers.
"""

from onnx import ModelProto

TRUSTED = frozenset(
    """Add Cast DequantizeLinear QuantizeLinear Identity""".split()  # noqa: SIM905
)


def is_trusted(model: ModelProto) -> bool:
    return all(node.op_type in TRUSTED for node in model.graph.node)
