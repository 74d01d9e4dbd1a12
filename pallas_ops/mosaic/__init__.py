"""Building blocks that the Mosaic GPU kernels of several families share."""
