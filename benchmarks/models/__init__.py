"""Whole models, beside the same models in plain JAX."""
