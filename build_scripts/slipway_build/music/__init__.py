"""Reads a HeartMuLa checkpoint, and writes it as the `music` task runs it."""
