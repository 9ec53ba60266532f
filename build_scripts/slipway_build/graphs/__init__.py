"""PyTorch graphs, and their way to ONNX."""
