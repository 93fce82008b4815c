"""For each kind of training, a dataset's row as token ids."""
