"""Composition of a running engine, on one machine or as a cluster worker."""
