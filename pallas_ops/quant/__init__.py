"""The quant family."""
