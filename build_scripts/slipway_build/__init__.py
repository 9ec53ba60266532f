"""Builds, checks and launches Triton model repositories; the command line."""
