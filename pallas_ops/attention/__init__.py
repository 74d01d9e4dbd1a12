"""Attention over packed sequences and over a paged cache.

The mainloops share `variant`, `mask`, `softmax`, `seqlen`, `pack_gqa`, `split_kv` and `epilogue`,
and read keys and values through the loaders in `kv`.
"""
