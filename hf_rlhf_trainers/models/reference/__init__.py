"""References that share most of their weights with the policy."""
