import sys

import numpy as np
import pytest

import tunecli
from tests.graph.import_harness import CPU
from tests.graph.lowering.running import model
from tests.graph.sweep import onnx_runtime
from tunecli.errors import UnsupportedError
from tunecli.runtime import fallback_engines
from tunecli.workloads.fallbacks import fallback_warning
from tunecli.workloads.resolve import load_program

POOLS = """[a] p = MaxRoiPool <pooled_shape = [2, 2]> (x, r)
    [b] q = MaxRoiPool <pooled_shape = [1, 1]> (x, r)
    [c] y = DeformConv(p, q, x)"""


def program(inputs, body):
    return load_program(model(inputs, body, opset=19), None, {}, CPU, open_axes=True)


def test_a_refusal_lists_every_unsupported_node():
    body = "[a] p = Magic(x) [b] q = Magic(p) [c] r = Elu <alhpa = 1.0> (q) [d] y = Spell(r)"
    with pytest.raises(UnsupportedError) as refusal:
        program("float[2] x", body)
    magic, elu, spell = str(refusal.value).splitlines()
    assert "Magic (node 'a'" in magic
    assert "The same goes for 'b'" in magic
    assert "'alhpa'" in elu
    assert "Spell (node 'd'" in spell


def test_without_onnx_runtime_a_refusal_lists_the_nodes_and_names_the_extra():
    with onnx_runtime(installed=False), pytest.raises(UnsupportedError) as refusal:
        program("float[2,1,1,1] x, float[2,5] r", POOLS)
    pools, convolution = str(refusal.value).splitlines()
    assert "'a'" in pools
    assert "'b'" in pools
    assert "pip install 'tunecli[onnxruntime]'" in convolution


def test_a_warning_names_the_cause_and_its_share():
    assert fallback_warning(program("float[2] x", "y = Exp(x)")) is None
    text = fallback_warning(program("float[N,3] x", "[s] a = Squeeze(x) b = Exp(a) y = Neg(b)"))
    assert "no generated code for Squeeze (node 's'). 2 more nodes must follow" in text
    assert "3 nodes in ONNX Runtime" in text
    body = """y = If (c) <then_branch = a () => (p) { n = Neg(x) [d] p = Det(n) },
        else_branch = b () => (q) { q = ReduceMax <keepdims = 0> (x) }>"""
    text = fallback_warning(program("float[3,3] x, bool c", body))
    assert "Det (node 'd'), which takes all of If (node 'y'). That is 4 nodes" in text


def test_the_real_onnx_runtime_is_found_where_tunecli_stands_in_for_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", tunecli)
    found = fallback_engines.onnx_runtime.__wrapped__()
    assert sys.modules["onnxruntime"] is tunecli
    session = found.InferenceSession(model("float[1] x", "y = Neg(x)").SerializeToString())
    assert type(session).__module__.startswith("onnxruntime")
    assert session.run(None, {"x": np.float32([2])}) == [-2]
