"""Times every op beside XLA, a plain copy and the installed PyTorch peers."""
