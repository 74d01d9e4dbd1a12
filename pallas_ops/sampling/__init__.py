"""Sampling, and speculative decoding."""
