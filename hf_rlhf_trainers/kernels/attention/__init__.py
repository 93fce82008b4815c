"""Causal attention over a packed batch, in one process or round a ring."""
