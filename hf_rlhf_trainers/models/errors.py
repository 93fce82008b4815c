"""Kept apart from what raises them, so that the command can catch them without importing torch."""


class ScoreError(ValueError):
    """A reward model gave a score that is not finite."""


class DivergenceError(RuntimeError):
    """Losses, gradients or weights are no longer finite."""
