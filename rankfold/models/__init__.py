"""Checkpoints, layer streaming and text. Structure is found by looking at a model, not by its name."""
