"""The formats of a weight, each of which plugs into the mainloop of `gemm.sm90`."""
