"""The KV loaders: one module for each way of storing keys and values."""
