"""Attention to keys that are stored as two bit planes."""
