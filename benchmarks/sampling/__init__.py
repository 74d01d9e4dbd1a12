"""Sampling and verification at a real vocabulary, with a cold L2."""
