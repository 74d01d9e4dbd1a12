"""The parts that a decoder's layers are made of, one file a kind."""
