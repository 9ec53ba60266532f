"""What the text-encoder tasks share at build time."""
