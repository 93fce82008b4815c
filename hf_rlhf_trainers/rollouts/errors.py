"""Kept apart from what raises it, so that the command can catch it without importing torch."""


class RewardError(ValueError):
    """A reward function cannot be called, or returned something that is no reward for each completion."""
