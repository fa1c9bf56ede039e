"""An ONNX file becomes a graph."""
