"""Auto-tune an ONNX model's kernels on your own hardware, and run the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# The first import of a subpackage binds its name here. Having it happen now, before the function
# of the same name is bound, leaves `tunecli.report` the function for good.
import_module("tunecli.report")

from tunecli.api import compile, describe, load, report, resume, tune  # noqa: E402
from tunecli.errors import TunecliError  # noqa: E402

if TYPE_CHECKING:
    from tunecli.deploy.model import Model
    from tunecli.records.summary import TuningSummary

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

_LAZY = {"Model": "tunecli.deploy.model", "TuningSummary": "tunecli.records.summary"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name == "backend":
        return import_module("tunecli.backend")
    if name == "__version__":
        return import_module("importlib.metadata").version("tunecli")
    raise AttributeError(f"module 'tunecli' has no attribute {name!r}")
