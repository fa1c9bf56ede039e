"""Runs ONNX's node tests through `tunecli.backend`, which uses only generated code.

    python examples/benchmarks/node_tests.py [--verbose] [PATTERN]

Exits 1 if any test gives a wrong answer, or an error that is not a refusal.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tunecli.backend
from tunecli.errors import TunecliError

RANDOM = ("Bernoulli", "RandomUniformLike")


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def outcome(case) -> tuple[str, str]:
    """`passed`, `refused`, `wrong` or `crashed`, and the reason.

    A test that expects one generator's random numbers is `random` if its shapes and types fit.
    """
    is_random = any(node.op_type in RANDOM for node in case.model.graph.node)
    try:
        model = tunecli.backend.prepare(case.model, threads=1)
        for inputs, expected in case.data_sets:
            outputs = model.run([as_array(value) for value in inputs])
            for got, wanted in zip(outputs, map(as_array, expected), strict=True):
                assert np.shape(got) == np.shape(wanted) and got.dtype == wanted.dtype
                if not is_random:
                    Runner.assert_similar_outputs([wanted], [got], case.rtol, case.atol)
    except TunecliError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    except Exception as error:
        return "crashed", repr(error)
    return "random" if is_random else "passed", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only tests whose names match")
    parser.add_argument("--verbose", action="store_true", help="say why each test is refused")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in load_model_tests(kind="node") if re.search(options.pattern, case.name)
        ]
    counts = Counter()
    for case in cases:
        result, reason = outcome(case)
        counts[result] += 1
        if result in ("wrong", "crashed") or (options.verbose and reason):
            print(f"{result}: {case.name}: {reason[:300]}", flush=True)
    print(f"{len(cases)} tests:", ", ".join(f"{n} {result}" for result, n in counts.most_common()))
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
