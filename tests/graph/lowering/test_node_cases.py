"""A sample of ONNX's own node tests. examples/benchmarks/node_tests.py runs them all."""

import importlib
import warnings

import pytest
from onnx.backend.test.case import node as node_cases

from examples.benchmarks.node_tests import outcome

# Importing one of these modules makes its cases. Making all of them takes ten seconds.
FAMILIES = [
    "averagepool",
    "convtranspose",
    "einsum",
    "gelu",
    "logsoftmax",
    "negativeloglikelihoodloss",
    "pad",
    "resize",
    "rotaryembedding",
    "scatterelements",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_cases_pass_or_are_refused(family):
    module = f"{node_cases.__name__}.{family}"
    before = len(node_cases._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(module)
    cases = node_cases._NodeTestCases[before:]
    outcomes = {case.name: outcome(case) for case in cases[:: max(len(cases) // 8, 1)]}
    assert {result for result, _ in outcomes.values()} <= {"passed", "refused"}, outcomes
    assert sum(result == "passed" for result, _ in outcomes.values()) > len(outcomes) / 2, outcomes
