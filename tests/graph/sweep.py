"""Operators, attributes and opsets in each position, against ONNX Runtime.

CI takes a seeded few. `python -m tests.graph.sweep [OPERATOR ...]` takes them all.
"""

import logging
import sys
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
from onnx import ModelProto, TensorProto, checker, defs, helper, numpy_helper

from tests.graph.import_harness import compiled, run_peer
from tests.graph.lowering.running import assert_same, model, sample
from tests.graph.sweep_cases import CASES
from tunecli.errors import UnsupportedError
from tunecli.runtime import fallback_engines

OLDEST_OPSET, ML_OPSET = 9, 3
SCHEMAS = defs.get_all_schemas_with_history()


def op_type(case):
    return case[1].partition("(")[0].partition("<")[0].rpartition(".")[2]


def versions(inputs, node, outputs="y"):
    """The case, its inputs and ONNX Runtime's answers, in each opset that changed its operator."""
    name = op_type((inputs, node))
    opsets = {max(one.since_version, OLDEST_OPSET) for one in SCHEMAS if one.name == name}
    for opset in sorted(opsets):
        proto = model(inputs, f"{outputs} = {node}", outputs, opset)
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
        context = checker.C.CheckerContext()
        context.ir_version = proto.ir_version
        context.opset_imports = {"": opset, "ai.onnx.ml": ML_OPSET}
        feed = sample(proto)
        try:
            checker.check_node(proto.graph.node[0], context)
            expected = run_peer(proto, feed)
        except Exception:
            # The opset cannot spell it, or ONNX Runtime has no answer. Its errors share no class.
            continue
        yield proto, feed, expected


def declared(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def plain(graph, feed):
    return feed


def in_branch(graph, feed):
    def branch(name):
        node = graph.node[0]
        outputs = [f"{output}_{name}" for output in node.output]
        results = [helper.make_empty_tensor_value_info(output) for output in outputs]
        body = helper.make_graph([node], name, [], results)
        body.node[0].output[:] = outputs
        return body

    branches = {name: branch(name) for name in ("then_branch", "else_branch")}
    graph.node[0].CopyFrom(helper.make_node("If", ["flag"], graph.node[0].output, **branches))
    graph.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    return {**feed, "flag": np.array(False)}


def after_selection(graph, feed):
    """The first input's first axis has a length that depends on the data."""
    name, array = next(iter(feed.items()), ("", np.array(0)))
    if not array.ndim:
        return None
    more = np.concatenate([array[:1], array])
    graph.input[0].CopyFrom(declared("more", more, more.shape))
    graph.input.append(helper.make_tensor_value_info("kept", TensorProto.BOOL, [len(more)]))
    graph.node.insert(0, helper.make_node("Compress", ["more", "kept"], [name], axis=0))
    others = {key: value for key, value in feed.items() if key != name}
    return {**others, "more": more, "kept": np.arange(len(more)) > 0}


def on_constants(graph, feed):
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in feed.items())
    del graph.input[:]
    return {}


def with_open_axes(graph, feed):
    """All of the first input's, and those of the others that look like them."""
    first = next(iter(feed.values()), np.array(0)).shape
    for at, value in enumerate(graph.input):
        shape = feed[value.name].shape
        is_weight = at and value.name in "wrb"
        axes = [None if size in first and size > 1 and not is_weight else size for size in shape]
        value.CopyFrom(declared(value.name, feed[value.name], axes))
    return feed if first else None


def with_operands_fed(graph, feed):
    """What is usually a constant, such as a shape, is known only when the model runs."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    graph.input.extend(declared(name, array, array.shape) for name, array in arrays.items())
    del graph.initializer[:]
    return {**feed, **arrays} if arrays else None


POSITIONS = (plain, in_branch, after_selection, on_constants, with_open_axes, with_operands_fed)


@contextmanager
def onnx_runtime(installed):
    """Gives a mock that shows whether tunecli asked for it."""
    module = fallback_engines.onnx_runtime() if installed else None
    with mock.patch.object(fallback_engines, "onnx_runtime", return_value=module) as asked:
        yield asked


def assert_agree(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        assert_same(*((got, wanted) if isinstance(wanted, list) else ([got], [wanted])))


def _opset(proto):
    return proto.opset_import[0].version


def check(version, position):
    """Raises on a wrong answer, or a refusal that does not name the extra. Says how it ran."""
    proto, (original, feed, expected) = ModelProto(), version
    proto.CopyFrom(original)
    # If has taken sequences since opset 13.
    is_invalid = position is in_branch and isinstance(expected[0], list) and _opset(proto) < 13
    if is_invalid or (feed := position(proto.graph, feed)) is None:
        return "not applicable"
    with onnx_runtime(installed=True) as asked, compiled(proto, fallback=True) as ours:
        assert_agree(ours.run(None, feed), expected)
    if not asked.called:
        return "generated"
    try:
        with onnx_runtime(installed=False), compiled(proto, fallback=True) as ours:
            assert_agree(ours.run(None, feed), expected)
    except UnsupportedError as error:
        if fallback_engines.INSTALL not in str(error):
            raise
        return "needs ONNX Runtime"
    return "falls back"


def main(names):
    logging.disable(logging.WARNING)
    counts = Counter()
    for case in CASES:
        for version in versions(*case) if op_type(case) in (names or [op_type(case)]) else ():
            for position in POSITIONS:
                try:
                    outcome, detail = check(version, position), ""
                except Exception as error:
                    outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
                counts[outcome] += 1
                if outcome not in ("generated", "not applicable"):
                    opset, detail = _opset(version[0]), " ".join(detail.split())
                    print(outcome, case[1], opset, position.__name__, detail[:300], flush=True)
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
