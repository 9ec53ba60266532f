"""What a GPU needs of a graph: half precision, optimisation profiles and TensorRT plans."""
