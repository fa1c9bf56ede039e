"""What runs a fallback: ONNX Runtime if it is installed, or else ONNX's reference evaluator."""

import importlib
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, defs, helper

from tunecli.errors import UnsupportedError
from tunecli.runtime.reference_operators import is_trusted
from tunecli.runtime.termination import POLL_S, check_termination
from tunecli.targets.forks import no_fork

INSTALL = "pip install 'tunecli[onnxruntime]'"
ONNX_RUNTIME, REFERENCE = "ONNX Runtime", "ONNX's reference evaluator"

_logger = logging.getLogger(__name__)

# Since this opset, a change to an operator has only added types, inputs and attributes.
_SETTLED_OPSET = 21
_IR_VERSION = 10
_FATAL_ONLY = 4


@dataclass(frozen=True)
class Engine:
    name: str
    session: Any
    inputs: Sequence[str]
    has_loop: bool = False

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        feed = dict(zip(self.inputs, arrays, strict=True))
        if not self.has_loop:
            return self.session.run(None, feed)
        # It may never end, so this thread stays free for Ctrl-C and for `RunOptions.terminate`.
        options = onnx_runtime().RunOptions()
        with ThreadPoolExecutor(1) as runner:
            try:
                result = runner.submit(self.session.run, None, feed, options)
                while not wait([result], POLL_S).done:
                    check_termination()
                return result.result()
            finally:
                options.terminate = True


@cache
def onnx_runtime() -> Any:
    """The real module, or None, even where a program has put tunecli in its place."""
    with no_fork:
        is_swapped = sys.modules.get("onnxruntime") is sys.modules["tunecli"]
        swapped = _take_out_modules() if is_swapped else {}
        if "onnxruntime" not in sys.modules:
            # It would report the user's models to its makers, though only tunecli asked for it.
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            return importlib.import_module("onnxruntime")
        except ImportError:
            return None
        finally:
            if is_swapped:
                # The program's later imports, as of the errors that it catches, must find ours.
                _take_out_modules()
                sys.modules.update(swapped)


def session_class(onnxruntime: Any) -> Any:
    """ONNX Runtime's own, even where `tunecli exec` or `record` has replaced the public name."""
    return onnxruntime.capi.onnxruntime_inference_collection.InferenceSession


def _take_out_modules() -> dict[str, Any]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "onnxruntime"]
    return {name: sys.modules.pop(name) for name in names}


def onnx_runtime_operators() -> set[tuple[str, str]]:
    """The domain and name of each operator that it has a schema for. Empty if it is missing."""
    if (module := onnx_runtime()) is None:
        return set()
    schemas = module.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(schema.domain, schema.name) for schema in schemas}


def every_node(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g)


def open_engine(serialised: bytes, *, for_reference: bool = False) -> Engine:
    """For a model of one node. Raises UnsupportedError, with the remedy, if there is none.

    With `for_reference`, the reference evaluator is the last resort for any operator.
    """
    model = ModelProto.FromString(serialised)
    inputs = [value.name for value in model.graph.input]
    try:
        has_loop = any(node.op_type == "Loop" for node in every_node(model.graph))
        return Engine(ONNX_RUNTIME, onnx_runtime_session(model), inputs, has_loop)
    except UnsupportedError as refusal:
        if not is_trusted(model):
            if not for_reference:
                raise
            _logger.warning(
                f"{model.graph.node[-1].op_type} runs in {REFERENCE}, as when this file was made, "
                "and that is not tested to be right for it; compile the model again"
            )
        # It is slow to import, and most models never need it.
        from onnx.reference import ReferenceEvaluator

        try:
            return Engine(REFERENCE, ReferenceEvaluator(model), inputs)
        except (NotImplementedError, RuntimeError, ImportError, TypeError, ValueError) as error:
            raise refusal from error


def onnx_runtime_session(model: ModelProto) -> Any:
    """Raises UnsupportedError if ONNX Runtime is missing or cannot run the model."""
    node = model.graph.node[-1]
    subject = (
        f"The operator {node.op_type} (node {node.name!r}, domain {node.domain or 'ai.onnx'!r})"
    )
    if (onnxruntime := onnx_runtime()) is None:
        raise UnsupportedError(
            f"{subject} has no generated code here, and needs ONNX Runtime: {INSTALL}."
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # A pool of its own would compete with the model's, and would not survive a fork.
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    reason = "NumPy lacks one of its types"
    if _has_numpy_types(model.graph):
        serialised = _in_known_opset(model).SerializeToString()
        try:
            return session_class(onnxruntime)(serialised, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its exceptions share no class.
            reason = str(error).rpartition(" : ")[2].partition("\n")[0][:200].rstrip(". ")
    raise UnsupportedError(
        f"{subject} is not supported: it has no generated code, and ONNX Runtime cannot run it "
        f"({reason}). Export the model with standard ONNX operators and common types."
    )


def _has_numpy_types(graph: GraphProto) -> bool:
    codes = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    return all(
        np.dtype(helper.tensor_dtype_to_np_dtype(code)).isbuiltin == 1 for code in codes if code
    )


@cache
def _implemented_opsets() -> dict[str, list[int]]:
    """By standard operator, the opsets of the versions that ONNX Runtime has a CPU kernel for."""
    opsets = defaultdict(list)
    for kernel in onnx_runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            opsets[kernel.op_name].append(kernel.version_range[0])
    return dict(opsets)


def _in_known_opset(model: ModelProto) -> ModelProto:
    """The model in the newest opset that ONNX Runtime implements for it, as that lags ONNX."""
    older = ModelProto()
    older.CopyFrom(model)
    older.ir_version = _IR_VERSION
    entry, node = (
        next(entry for entry in older.opset_import if not entry.domain),
        older.graph.node[-1],
    )
    own = entry.version
    if own <= _SETTLED_OPSET or len(list(every_node(model.graph))) > len(model.graph.node):
        return older
    implemented = [] if node.domain else _implemented_opsets().get(node.op_type, [])
    opset = max([_SETTLED_OPSET, *(opset for opset in implemented if opset <= own)])
    if node.domain:
        entry.version = opset
    elif having := [later for later in range(opset, own + 1) if defs.has(node.op_type, later)]:
        # A new operator may have no kernel, and be expanded from its function.
        entry.version = opset = having[0]
        known = defs.get_schema(node.op_type, opset).attributes
        newest = defs.get_schema(node.op_type, own).attributes
        for attribute in [added for added in node.attribute if added.name not in known]:
            default = newest[attribute.name].default_value
            value = helper.get_attribute_value(attribute)
            if default.type and helper.get_attribute_value(default) == value:
                node.attribute.remove(attribute)
    return older
