"""`auto`, the default hosting policy."""
