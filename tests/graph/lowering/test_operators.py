"""Each operator against ONNX Runtime, in every opset in which it changed."""

from functools import cache

import numpy as np
import pytest
from onnx import checker, defs
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as peer_errors

from tests.graph.import_harness import run_peer
from tests.graph.lowering.operator_cases import CASES
from tests.graph.lowering.running import assert_same, generated, interpreted, model, sample
from tunecli.graph.lowering import DIRECT_OPERATORS

OLDEST_OPSET = 9
# fmt: off
TESTED_ON_THEIR_OWN = {
    "Compress", "If", "Loop", "Multinomial", "NonMaxSuppression", "NonZero", "RandomNormal",
    "RandomNormalLike", "RandomUniform", "RandomUniformLike", "RoiAlign", "Unique",
}
# fmt: on
PEER_REFUSALS = (peer_errors.NotImplemented, peer_errors.InvalidGraph, peer_errors.Fail)


@cache
def changes():
    opsets = {}
    for schema in defs.get_all_schemas_with_history():
        opsets.setdefault(schema.name, set()).add(max(schema.since_version, OLDEST_OPSET))
    return opsets


def op_type(case):
    return case[1].partition("(")[0].partition("<")[0]


def versions(inputs, node, outputs="y"):
    """The case in each opset that can spell it."""
    for opset in sorted(changes().get(op_type((inputs, node)), ())):
        proto = model(inputs, f"{outputs} = {node}", outputs, opset)
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = proto.ir_version, {"": opset}
        try:
            checker.check_node(proto.graph.node[0], context)
        except checker.ValidationError:
            continue
        yield opset, proto


@pytest.mark.parametrize("case", CASES, ids=op_type)
def test_operator(case):
    known = list(versions(*case))
    if op_type(case) not in changes():
        pytest.skip("this release of onnx does not have the operator")
    feed, compared = sample(known[0][1]), []
    for opset, proto in known:
        try:
            compared.append((proto, run_peer(proto, feed)))
        except PEER_REFUSALS:
            continue
        assert_same(interpreted(proto, feed), compared[-1][1], f"opset {opset}")
    if not compared:
        # The operator is newer than ONNX Runtime.
        with np.errstate(all="ignore"):
            compared.append((known[-1][1], ReferenceEvaluator(known[-1][1]).run(None, feed)))
    proto, expected = compared[-1]
    assert_same(generated(proto, feed), expected)


def test_every_operator_has_a_case():
    assert set(map(op_type, CASES)) == DIRECT_OPERATORS - TESTED_ON_THEIR_OWN
