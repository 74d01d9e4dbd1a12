"""Checking kernels against their references. The tests and the benchmarks use the same cases."""
