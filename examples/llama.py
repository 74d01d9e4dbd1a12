"""The decoder's main names, for programs that import them from here."""

from examples.blocks.common import PAGE_SIZE, Config
from examples.decoder import KVCache, Model, empty_cache, extend, logits, prefill

__all__ = ["PAGE_SIZE", "Config", "KVCache", "Model", "empty_cache", "extend", "logits", "prefill"]
