"""What writes completions."""
