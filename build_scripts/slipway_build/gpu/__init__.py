"""TensorRT's optimisation profiles and plans."""
