"""Matmuls on Hopper that unpack a quantised weight on its way to the tensor cores."""
