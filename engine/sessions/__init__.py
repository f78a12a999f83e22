"""One device as a function of its log: deduplication, leases and policy calls."""
