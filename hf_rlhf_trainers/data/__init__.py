"""From dataset rows to records, token ids and batches."""
