"""What the package says of itself once `sys.modules["onnxruntime"]` is tunecli."""

from functools import cache
from importlib.machinery import PathFinder

_INTERFACE_VERSION = "1.23.0"
"""A release of ONNX Runtime whose sessions have the interface that tunecli's follow."""


@cache
def folders() -> list[str]:
    """The real package's, from which libraries import tools such as `onnxruntime.transformers`."""
    spec = PathFinder.find_spec("onnxruntime")
    return list(spec.submodule_search_locations or ()) if spec else []


def version() -> str:
    """ONNX Runtime's, since that is what programs check."""
    from importlib import metadata

    names = metadata.packages_distributions().get("onnxruntime")
    return metadata.version(names[0]) if names else _INTERFACE_VERSION
