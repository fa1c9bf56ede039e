"""ONNX Runtime's Python interface over compiled models, for `import tunecli as ort`."""
