"""What ONNX's reference evaluator may run. It is silently wrong for many other operators.

`tests/graph/test_sweep.py` holds each of these to ONNX Runtime's answers. Most have generated
code, and come here only with a narrow type or an input of unknown rank.
"""

from onnx import ModelProto

_NAMES = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd BitwiseNot
BitwiseOr BitwiseXor Cast Ceil Clip Compress Concat ConstantOfShape Cos Cosh CumProd CumSum
DequantizeLinear Det Div Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements
GatherND Gelu Gemm Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
LessOrEqual Log MatMul Max Mean Min Mod Mul Neg NonZero Not Or Pow QuantizeLinear Range Reciprocal
ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
ReduceSumSquare Relu Reshape Round SequenceConstruct Shape Sigmoid Sign Sin Sinh Size Slice Softmax
Split SplitToSequence Sqrt Squeeze Sub Sum Tan Tanh Tile Transpose Trilu Where Xor
"""
SEQUENCE_OPERATORS = (
    "ConcatFromSequence",
    "SequenceAt",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
)
TRUSTED = frozenset(
    [("", name) for name in (*_NAMES.split(), *SEQUENCE_OPERATORS)]
    + [("ai.onnx.ml", name) for name in ("ArrayFeatureExtractor", "Binarizer", "Scaler")]
)


def is_trusted(model: ModelProto) -> bool:
    """Import has restated the model's node in the newest opset, unless it holds subgraphs."""
    return all((node.domain, node.op_type) in TRUSTED for node in model.graph.node)
