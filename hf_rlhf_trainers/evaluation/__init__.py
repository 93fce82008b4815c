"""Judging reward models on a dataset: the statistics, and the report that shows them."""
