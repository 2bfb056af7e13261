"""From a torch module to a finished ONNX file: `tracing` makes the graph, and the other modules rewrite it."""
