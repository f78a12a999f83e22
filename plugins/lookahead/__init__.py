"""`lookahead`, the default staged policy."""
