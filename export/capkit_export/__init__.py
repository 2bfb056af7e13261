"""Torch modules to ONNX, and ONNX to TensorRT engines. This package knows nothing of captions."""
