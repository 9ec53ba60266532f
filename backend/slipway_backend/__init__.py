"""What runs inside Triton: tasks, engines and batching, on numpy."""
