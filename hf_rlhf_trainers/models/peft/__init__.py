"""Adapters: adding them, choosing their layers, and their files."""
