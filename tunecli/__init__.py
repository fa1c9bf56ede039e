"""Auto-tune an ONNX model's kernels on your own hardware, and run the result."""
