"""Data files, as people save them, as rows.

The readers in `datasets` guess types, so `NA` becomes a missing value, `007` a number and `2024-01-01` a timestamp;
they also refuse a column that mixes text and lists, and name no line. Text files are therefore parsed here, and
`datasets` stores the result.
"""
