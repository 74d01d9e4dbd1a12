"""The formats of a weight, each of which plugs into every GEMM, dense and grouped."""
