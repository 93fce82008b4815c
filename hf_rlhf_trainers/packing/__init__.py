"""A padded batch reduced to its distinct tokens."""
