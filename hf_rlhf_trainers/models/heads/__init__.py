"""Models with a head of ours on a transformers model: reward models, critics and policies with a value head."""
