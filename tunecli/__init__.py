"""Auto-tune an ONNX model's kernels on your own hardware, and run the result."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunecli import swap
from tunecli.api import compile, describe, load, patch_onnxruntime, report, resume, tune
from tunecli.errors import TunecliError
from tunecli.targets.forks import no_fork

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary
    from tunecli.runtime.model import Model
    from tunecli.session.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        enable_telemetry_events,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_seed,
    )
    from tunecli.session.providers import get_all_providers, get_available_providers, get_device
    from tunecli.session.session import InferenceSession, ModelMetadata, NodeArg
    from tunecli.session.values import IOBinding, OrtValue, SessionIOBinding
    from tunecli.workloads.user.definitions import Function, Kernel

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "Function",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Kernel",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "TunecliError",
    "TuningSummary",
    "compile",
    "describe",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "patch_onnxruntime",
    "preload_dlls",
    "report",
    "resume",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "tune",
]

_LAZY = {
    "Model": "runtime.model",
    "TuningSummary": "records.summary",
    **dict.fromkeys(("Function", "Kernel"), "workloads.user.definitions"),
    **dict.fromkeys(("InferenceSession", "ModelMetadata", "NodeArg"), "session.session"),
    **dict.fromkeys(("IOBinding", "OrtValue", "SessionIOBinding"), "session.values"),
    **dict.fromkeys(
        ("get_all_providers", "get_available_providers", "get_device"), "session.providers"
    ),
}
_OPTIONS = "session.options"
"""Has the other names that are imported on demand."""
_OWN_PATH = globals().pop("__path__")
"""`__getattr__` answers for it, since a swap adds to it."""


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in __all__:
        wanted = _LAZY.get(name, _OPTIONS)
        with no_fork:
            import_module(f"tunecli.{wanted}")
            # A session holds this lock while it compiles. With all names bound that can be, the
            # callers of other sessions never come here to wait for it.
            for one in set(__all__) - globals().keys():
                if (module := f"tunecli.{_LAZY.get(one, _OPTIONS)}") in sys.modules:
                    globals()[one] = getattr(import_module(module), one)
        return globals()[name]
    if name in ("backend", "capi"):
        return import_module(f"tunecli.{name}")
    is_swapped = sys.modules.get("onnxruntime") is sys.modules.get(__name__)
    if name == "__path__":
        return [*_OWN_PATH, *swap.folders()] if is_swapped else _OWN_PATH
    if name == "__version__":
        return (
            swap.version() if is_swapped else import_module("importlib.metadata").version(__name__)
        )
    raise AttributeError(f"module 'tunecli' has no attribute {name!r}")
