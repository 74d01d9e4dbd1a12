"""Converting a large weight between formats, against the copy bandwidth."""
