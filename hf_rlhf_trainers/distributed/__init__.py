"""What differs when there are several processes: weights that are sharded, and calls that all must make."""
