"""Recording, tuning and running a whole program that was written for ONNX Runtime."""
