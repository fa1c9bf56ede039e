"""Auto-tune an ONNX model's kernels on your own hardware, and run the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunecli.api import compile, describe, load, report, resume, tune
from tunecli.errors import TunecliError

if TYPE_CHECKING:
    from tunecli.records.summary import TuningSummary
    from tunecli.runtime.model import Model

__all__ = [
    "Model",
    "TunecliError",
    "TuningSummary",
    "compile",
    "describe",
    "load",
    "report",
    "resume",
    "tune",
]

_LAZY = {"Model": "tunecli.runtime.model", "TuningSummary": "tunecli.records.summary"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name == "backend":
        return import_module("tunecli.backend")
    if name == "__version__":
        return import_module("importlib.metadata").version("tunecli")
    raise AttributeError(f"module 'tunecli' has no attribute {name!r}")
