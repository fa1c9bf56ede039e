import numpy as np
import pytest
from onnx import ModelProto, TensorProto

from tests.graph import sweep
from tests.graph.import_harness import Sketch, interpret, run_peer
from tests.graph.lowering.running import model, sample
from tests.graph.sweep import POSITIONS, assert_agree, check, onnx_runtime, op_type, versions
from tests.graph.sweep_cases import CASES
from tunecli.graph.loading.load import load_graph
from tunecli.runtime.fallback_engines import REFERENCE, open_engine
from tunecli.runtime.reference_operators import SEQUENCE_OPERATORS, TRUSTED

CASES_IN_EACH_POSITION = 6
# Where ONNX's reference evaluator or its shape inference is wrong: words of a case, and a position.
KNOWN_TRAPS = [
    (("0.7,0.7", "nearest", '""'), "plain"),
    (("1.3,0.35", 'nearest">(x, s)'), "with_operands_fed"),
    (("ConvTranspose", "[1, 2]", "SAME_UPPER"), "plain"),
    (("ConvTranspose", "[0, 0]", "output_shape=[5,6]"), "plain"),
    (("ConvTranspose", "[0, 0]", "pads"), "on_constants"),
    (("ConvTranspose", "[0, 0]", "pads"), "after_selection"),
    (("MaxPool", "[1, 1]", "pads=[0,1,1,1]"), "after_selection"),
    (("AveragePool", "count_include_pad=1"), "after_selection"),
    (("BatchNormalization",), "in_branch"),
    (("Unsqueeze<axes",), "in_branch"),
    (("LSTM", "Affine"), "plain"),
    (("LSTM", "reverse"), "plain"),
    (("STFT", "float[2,30] x"), "plain"),
    (("Normalizer", "MAX"), "plain"),
    (("TreeEnsembleRegressor",), "plain"),
    (("MaxRoiPool",), "plain"),
]


@pytest.mark.parametrize(("words", "position"), KNOWN_TRAPS)
def test_a_known_trap(words, position):
    case = next(case for case in CASES if all(word in " ".join(case) for word in words))
    assert check(next(versions(*case)), getattr(sweep, position)) != "not applicable"


def by_reference(proto, feed):
    with onnx_runtime(installed=False), np.errstate(all="ignore"):
        engine = open_engine(proto.SerializeToString())
        assert engine.name == REFERENCE
        results = engine.run([feed[name] for name in engine.inputs])
    return [one if isinstance(one, list) else np.asarray(one) for one in results]


@pytest.mark.parametrize("position", POSITIONS)
def test_some_operators_in_a_position(position):
    rng = np.random.default_rng(POSITIONS.index(position))
    for at in rng.choice(len(CASES), CASES_IN_EACH_POSITION, replace=False):
        if found := list(versions(*CASES[at])):
            check(found[rng.integers(len(found))], position)


@pytest.mark.parametrize("name", sorted({name for _, name in TRUSTED} - {*SEQUENCE_OPERATORS}))
def test_the_reference_evaluator_is_right_where_it_is_trusted(name):
    found = [list(versions(*case)) for case in CASES if op_type(case) == name]
    # Import restates a node in the newest opset, so the older spellings do not reach it.
    newest = [known[-1] for known in found if known and known[-1][0].opset_import[0].version > 12]
    newest = newest or [known[-1] for known in found if known]
    assert newest
    for original, feed, expected in newest:
        proto = ModelProto.FromString(original.SerializeToString())
        proto.opset_import[0].version = max(proto.opset_import[0].version, 19)
        assert_agree(by_reference(proto, feed), expected)


@pytest.mark.parametrize("position", [0, 2, -1, -3])
def test_the_reference_evaluator_is_right_on_sequences(position):
    body = """s = SplitToSequence <axis = 1, keepdims = 0> (x) none = SequenceEmpty()
        a = SequenceAt(s, i) b = SequenceLength(s) c = SequenceErase(s, i) d = SequenceErase(s)
        e = SequenceInsert(s, z, i) f = SequenceInsert(none, z)
        g = ConcatFromSequence <axis = -1> (s)
        h = ConcatFromSequence <axis = -1, new_axis = 1> (s)"""
    inputs = f"float[2,3,4] x, float[2,4] z, int64 i = {{{position}}}"
    proto = model(inputs, body, ", ".join("abcdefgh"))
    assert {node.op_type for node in proto.graph.node} > {*SEQUENCE_OPERATORS}
    assert_agree(by_reference(proto, sample(proto)), run_peer(proto, sample(proto)))


@pytest.mark.parametrize("kind", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "UINT4"])
def test_the_reference_evaluator_converts_narrow_types(kind):
    m, code = Sketch(21), getattr(TensorProto, kind)
    x = m.feed(m.random(40) * 9)
    if kind == "BFLOAT16":
        y = m.Cast(m.Cast(x, to=code), to=TensorProto.FLOAT)
    else:
        zero = m.constant(0)
        m.weights[-1].CopyFrom(TensorProto(name=zero, data_type=code, int32_data=[0]))
        y = m.DequantizeLinear(m.QuantizeLinear(x, 0.7, zero), 0.7, zero)
    proto = m.model(y)
    with onnx_runtime(installed=False):
        outputs = interpret(load_graph(proto), m.feeds)
    assert_agree(outputs, run_peer(proto, m.feeds))
