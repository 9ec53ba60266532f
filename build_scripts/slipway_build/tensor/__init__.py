"""The `tensor` task's sources: ONNX files, Paddle models and image classifiers."""
