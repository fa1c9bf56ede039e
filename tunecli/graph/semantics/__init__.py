"""One ONNX node's attributes, types and constant value."""
