"""A padded batch reduced to its distinct tokens, and attention over that layout."""
