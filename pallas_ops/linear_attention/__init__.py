"""Linear attention: the gated delta rule, and the convolution and the norm around it."""
