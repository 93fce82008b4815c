"""The parts that a trainer owns. Each gets what it needs as arguments, and none gets the trainer."""
