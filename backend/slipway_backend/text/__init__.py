"""What the text-encoder tasks share: tokenising, packing and batching."""
