"""The parts of the launcher: Triton's process, its view of the repository, and reloading."""
