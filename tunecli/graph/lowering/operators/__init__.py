"""The rules for ONNX's operators, one module a family. Importing a module registers its rules."""

from tunecli.graph.lowering.operators import activations, elementwise, views

__all__ = ["activations", "elementwise", "views"]
