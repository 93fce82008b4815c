"""What a pass reads out of a model: a loss, log-probabilities, scores or values."""
