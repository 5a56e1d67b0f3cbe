"""Attention over the keys that each query chose."""
