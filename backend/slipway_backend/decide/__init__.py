"""How `decide` reads a request: for GLiNER2 checkpoints, and for NLI ones."""
