"""The ops that map rows to rows, against the copy bandwidth and in a device loop."""
