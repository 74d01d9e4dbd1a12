"""A file for each family of model, which reads its checkpoints into a `decoder.Model`."""
