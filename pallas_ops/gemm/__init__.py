"""The GEMM family: dense and grouped matrix products, with plain or quantised weights."""
