"""Mixed int8: which matrix products to quantise, how, and the ONNX graph that results."""
