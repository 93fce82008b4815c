"""The ways in which a batch can go through a model. Each gives what the model makes of each row alone."""
