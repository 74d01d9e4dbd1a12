"""CUDA kernels behind XLA FFI: their sources, and what builds and loads them at first use."""

from pallas_ops.ffi.library import SOURCES, Library

__all__ = ["SOURCES", "Library"]
