"""ONNX import, the passes, and lowering to a program of tasks."""
