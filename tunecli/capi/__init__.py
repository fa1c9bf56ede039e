"""The path under which programs find ONNX Runtime's exceptions."""

from tunecli.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
