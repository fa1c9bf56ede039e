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
REFUSED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_scatter_elements_mean",
    "test_scatter_elements_mean_integer",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_cases_pass_unless_they_are_listed_as_refused(family):
    module = f"{node_cases.__name__}.{family}"
    before = len(node_cases._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(module)
    cases = node_cases._NodeTestCases[before:]
    assert cases
    for case in cases[:: max(len(cases) // 8, 1)]:
        result, reason = outcome(case)
        assert result == ("refused" if case.name in REFUSED else "passed"), (case.name, reason)
