"""A mock of cuda-bindings."""
