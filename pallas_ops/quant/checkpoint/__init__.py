"""Reading and writing checkpoints. It takes the `checkpoints` extra."""
