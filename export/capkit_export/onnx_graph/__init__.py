"""From a torch module to a finished ONNX file."""
