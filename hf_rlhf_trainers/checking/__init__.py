"""What a trainer would make of a dataset, found without loading any weights."""
