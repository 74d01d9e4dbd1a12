"""The loop of `examples/serve.py`, on our ops and on plain JAX."""
