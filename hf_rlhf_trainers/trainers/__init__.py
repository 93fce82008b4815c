"""One trainer a file, on `BaseTrainer` and its `components`."""
