import numpy as np
import pytest
from onnx import TensorProto, helper, parser

from tests.graph.import_harness import CPU, Sketch, check_calls, checked, work
from tunecli.errors import ModelError, UnsupportedError
from tunecli.graph.loading import functions
from tunecli.graph.loading.load import load_graph
from tunecli.graph.pipeline import prepare
from tunecli.graph.semantics.protos import NEWEST_OPSET

X = {"x": np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, 3, 4)}


def parse(body, opset=17, rest=""):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.vendor" : 1]>'
    return parser.parse_model(f"{header} g (float[2,3,4] x) => (float[] y) {{ {body} }} {rest}")


def function(text):
    return f'<domain: "local", opset_import: ["" : 17, "local" : 1]> {text}\n'


def test_shape_arithmetic_is_folded_with_the_bound_shape():
    m = Sketch()
    x = m.input(2, 3, 4)
    rows = m.Div(m.Size(x), m.Gather(m.Shape(x), -1))
    model = m.model(m.Reshape(x, m.Concat(m.Unsqueeze(rows, [0]), [-1], axis=0)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    graph = load_graph(model, dims={"batch": 5})
    assert [graph.shape(node.output) for node in graph.nodes] == [(15, 4)]


@pytest.mark.parametrize(
    "build",
    [
        lambda m: m.Div([-7, 7, -8], [2, -2, 2]),
        lambda m: m.Mod([-7, 7], [2, -2]),
        lambda m: m.Cast(np.float32([-1.7, 2.9]), to=TensorProto.INT32),
        lambda m: m.Slice(np.arange(5), [-9], [-99], [0], [-1]),
        lambda m: m.Slice(np.arange(5), [2**62], [-(2**62)], [-1], [-2]),
        lambda m: m.Range(1.0, 2.0, 0.3),
        lambda m: m.Gather(np.arange(6).reshape(2, 3), [[-1, 0]], axis=1),
        lambda m: m.Where(m.Less(m.Expand([[1], [5]], [2, 3]), [2, 1, 6]), 1.0, 2.0),
        lambda m: m.Reshape(m.Transpose(np.arange(6).reshape(2, 3)), [6]),
        lambda m: m.NonZero([0, 3, 4]),
        lambda m: m.Trilu(m.ConstantOfShape([3, 3], value=helper.make_tensor("", 1, [1], [2]))),
    ],
)
def test_constants_fold_to_the_right_value(build):
    m = Sketch()
    assert not m.check(build(m)).nodes


def test_a_large_constant_takes_no_memory():
    m = Sketch()
    big = m.Add(m.ConstantOfShape([1 << 17, 1 << 17]), 3.0)
    grid = m.Add(m.random(1 << 17, 1), m.random(1 << 17))
    graph = load_graph(m.model(m.Reshape(big, [-1]), grid))
    assert graph.constants[next(iter(graph.outputs.values()))].strides == (0,)
    assert [node.op_type for node in graph.nodes] == ["Add"]


def test_random_operators_are_neither_folded_nor_merged():
    m = Sketch()
    y = m.Sub(m.RandomUniform(shape=[2]), m.RandomUniform(shape=[2]))
    assert work(load_graph(m.model(y))) == {"RandomUniform": 2, "Sub": 1}


def test_repeated_and_dead_nodes_go():
    graph = checked(parse("a = Exp(x) b = Exp(x) c = Sin(x) d = Dropout(b) y = Add(a, d)"), X)
    assert work(graph) == {"Exp": 1, "Add": 1}


def test_an_output_may_be_an_input_a_constant_or_another_output():
    m = Sketch()
    x = m.input(3)
    m.check(m.Identity(x), m.Neg(2.0), m.Exp(x), m.Exp(x))


def test_nodes_may_come_in_any_order():
    checked(parse("y = Add(a, b) b = Exp(a) a = Neg(x)"), X)


def test_known_sequences_become_tensors():
    m = Sketch()
    x = m.input(5, 3)
    pieces = m.SequenceErase(m.SequenceInsert(m.SplitToSequence(x, 2), x, -1), 0)
    rows = m.SplitToSequence(x, keepdims=0)
    stacked = m.ConcatFromSequence(rows, axis=-1, new_axis=1)
    graph = m.check(
        m.SequenceAt(pieces, -1),
        m.ConcatFromSequence(pieces, axis=0),
        stacked,
        m.SequenceLength(rows),
    )
    assert work(graph) == {"Concat": 2}


def test_local_functions_are_inlined_with_their_attributes():
    leak = function(
        "leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"
    )
    both = function(
        "both <s> (a) => (b) { c = local.leak <slope: float = @s> (a) b = local.leak(c) }"
    )
    graph = checked(parse("y = local.both <s = 0.5> (x)", rest=leak + both), X)
    assert [node.attributes["alpha"] for node in graph.nodes] == [0.5, 0.25]


def test_an_operator_is_named_after_itself_when_its_body_is_inlined():
    m = Sketch(23)
    y = m.RotaryEmbedding(m.input(1, 2, 3, 4), m.random(1, 3, 2), m.random(1, 3, 2))
    assert {node.op_types for node in m.check(y).nodes} == {("RotaryEmbedding",)}


BRANCHES = """y = If (c) <then_branch = a () => (float[2,3,4] p) { p = Softmax(n) },
                          else_branch = b () => (float[2,3,4] q) { q = Exp(n) }>"""


def test_if_on_a_constant_is_its_branch():
    condition = "n = Neg(x) s = Size(x) t = Constant <value = int64 {30}> () c = Greater(s, t)"
    assert work(checked(parse(condition + BRANCHES), X)) == {"Neg": 1, "Exp": 1}


ADD = function("add (a, b) => (c) { c = Add(a, b) }")


def loop(rounds, condition):
    return f"""{rounds} go = Constant <value = bool {{1}}> () one = Constant <value_int = 1> ()
        last, y = Loop (n, go, x) <body = b (int64 i, bool c, float[2,3,4] a)
            => (bool d, float[2,3,4] r, float[2,3,4] s)
            {{ {condition} r = local.add(a, x) s = Exp(r) }}>"""


@pytest.mark.parametrize(
    ("rounds", "condition", "unrolled"),
    [
        ("n = Constant <value_int = 3> ()", "d = Identity(c)", True),
        ("n = Constant <value_int = 9> ()", "d = Less(i, one)", True),
        ("m = ReduceMax <keepdims = 0> (x) n = Cast <to = 7> (m)", "d = Identity(c)", False),
    ],
)
def test_a_loop_is_unrolled_if_its_rounds_are_known(rounds, condition, unrolled):
    model = parse(loop(rounds, condition), rest=ADD)
    graph = load_graph(model)
    assert work(graph)["Loop"] == (not unrolled)
    if unrolled:
        checked(model, X)


def test_a_very_long_loop_stays_one():
    model = parse(loop("n = Constant <value_int = 99999999> ()", "d = Identity(c)"), rest=ADD)
    assert work(load_graph(model)) == {"Loop": 1}


def test_scan_is_unrolled():
    body = """start = ReduceMax <axes = [2], keepdims = 0> (x)
        last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_axes = [-1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2,3] a, float[2,3] item) => (float[2,3] r, float[2,3] s)
            { r = Add(a, item) s = Exp(r) }>"""
    assert work(checked(parse(body), X))["Scan"] == 0


def test_a_quantised_weight_is_left_for_the_passes():
    m = Sketch()
    x = m.DequantizeLinear(m.QuantizeLinear(m.input(2, 4), 0.1, np.int8(0)), 0.1, np.int8(0))
    weight = np.arange(12, dtype=np.int8).reshape(4, 3)
    integers = m.MatMulInteger(m.feed(np.ones((2, 4), np.uint8)), weight)
    outputs = m.MatMul(x, m.DequantizeLinear(weight, 0.5)), integers
    assert work(load_graph(m.model(*outputs)))["DequantizeLinear"] == 2


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (
            "[n1] y = com.vendor.Magic(x)",
            UnsupportedError,
            r"Magic \(node 'n1', domain 'com.vendor'",
        ),
        ("y = Magic(x)", UnsupportedError, "Magic.*'ai.onnx'"),
        ("y = LeakyRelu <alhpa = 0.5> (x)", UnsupportedError, "'alhpa'.*Did you mean 'alpha'"),
        ("y = Squeeze <axes = [0]> (x)", UnsupportedError, "'axes', which is unknown"),
        ('y = LeakyRelu <alpha = "a"> (x)', ModelError, "must be float"),
        ("y = Concat(x)", ModelError, "lacks its attribute 'axis'"),
        ("y = Add(x)", ModelError, "cannot have 1 inputs"),
        ("y = Add(x, z)", ModelError, "'z', which nothing produces"),
        ("a = Add(x, y) y = Neg(a)", ModelError, "cycle"),
        ("y = Neg(x) y = Exp(x)", ModelError, "'y' twice"),
        ("y = MatMul(x, x)", ModelError, r"MatMul.*float32\[2, 3, 4\].*--input-shapes"),
        ("s = Constant <value_ints = [5, 5]> () y = Reshape(x, s)", ModelError, "Reshape"),
        (
            "i = Constant <value_int = 3> () s = Shape(x) y = Gather(s, i)",
            ModelError,
            "out of range",
        ),
        ("w = Constant <value = float[1,2,1] {1, 1}> () y = Conv(x, w)", ModelError, "2 channels"),
        ("w = Constant <value_floats = [1.0, 2.0]> () y = PRelu(x, w)", ModelError, "broadcast"),
        ("y = Transpose <perm = [1, 0]> (x)", ModelError, "perm"),
        ("y = LRN <size = 0> (x)", ModelError, "size must be positive"),
        ("y = MaxPool <kernel_shape = [2], strides = [0]> (x)", ModelError, "positive"),
        (
            "s = Constant <value_ints = [99999999, 99999999]> () y = ConstantOfShape(s)",
            ModelError,
            "too large",
        ),
    ],
)
def test_a_faulty_model_gets_one_clear_error(body, error, message):
    with pytest.raises(error, match=message):
        load_graph(parse(body))


def test_a_newer_opset_asks_for_an_upgrade():
    with pytest.raises(UnsupportedError, match="Upgrade onnx"):
        load_graph(parse("y = Neg(x)", opset=NEWEST_OPSET + 1))


def test_functions_cannot_recurse_or_multiply_without_end():
    with pytest.raises(ModelError, match="recursive"):
        load_graph(parse("y = local.f(x)", rest=function("f (a) => (b) { b = local.f(a) }")))
    doubling = "".join(
        function(f"f{at} (a) => (b) {{ c = local.f{at + 1}(a) b = local.f{at + 1}(c) }}")
        for at in range(22)
    )
    with pytest.raises(ModelError, match=f"limit of {functions.MAX_NODES:,}"):
        load_graph(parse("y = local.f0(x)", rest=doubling))


def test_a_long_chain_needs_no_recursion():
    m = Sketch()
    y = m.input(2)
    for _ in range(1100):
        y = m.Neg(y)
    m.nodes.reverse()
    assert len(load_graph(m.model(y)).nodes) == 1100


def test_a_task_too_large_for_memory_is_refused():
    m = Sketch()
    model = m.model(m.MatMul(m.input(1, 8), m.random(8, 8)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    with pytest.raises(ModelError, match=r"matmul_\w+ is too large for memory"):
        prepare(load_graph(model, {"x0": (1 << 36, 8)}), CPU)


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Max"])
def test_a_node_may_have_hundreds_of_inputs(op_type):
    m = Sketch()
    model = m.model(getattr(m, op_type)(*(m.input(1) for _ in range(250))))
    if op_type == "Sum":
        check_calls(model, [m.feeds])
    checked(model, m.feeds)


def test_a_model_may_be_bytes_and_says_what_it_declares():
    m = Sketch()
    model = m.model(m.Neg(m.feed(m.random(2, 3), ("batch", None))))
    model.producer_name = "sketch"
    helper.set_model_props(model, {"rate": "16000"})
    description = load_graph(model.SerializeToString(), open_axes=True).description
    assert description.axes["x0"] == ("batch", None)
    assert (description.producer_name, description.custom_metadata) == ("sketch", {"rate": "16000"})
    with pytest.raises(ModelError, match="given as bytes is not an ONNX model"):
        load_graph(b"weights")


def test_an_output_that_is_no_tensor_is_described_as_onnx_spells_it():
    m = Sketch()
    model = m.model(y := m.SequenceConstruct(m.input(2)))
    model.graph.output[0].CopyFrom(
        helper.make_tensor_sequence_value_info(y, TensorProto.FLOAT, None)
    )
    assert load_graph(model).description.types == {y: "seq(tensor(float))"}


def test_an_input_with_a_default_is_a_constant_unless_it_is_fed():
    m = Sketch()
    model = m.model(m.Mul(m.input(3), gain := m.constant(2.0)))
    model.graph.input.append(helper.make_tensor_value_info(gain, TensorProto.FLOAT, []))
    graph = load_graph(model)
    assert (graph.inputs, list(graph.description.defaults)) == (("x0",), [gain])
    check_calls(model, [{**m.feeds, gain: np.array(5, np.float32)}], fed=[gain])
