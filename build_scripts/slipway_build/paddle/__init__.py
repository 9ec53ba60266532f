"""Paddle inference folders as sources. Nothing here imports Paddle itself."""
