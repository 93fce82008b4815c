"""Losses as small functions of plain tensors, computed in fp32."""
