"""Continuous batching: the requests, the pages of the cache, and the loop that runs them."""
