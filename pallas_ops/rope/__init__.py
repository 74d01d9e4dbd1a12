"""The rope family."""
