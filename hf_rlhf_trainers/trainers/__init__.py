"""One trainer a file, on the shared parts in `base`."""
