"""Comparing policies on traces, and showing the results."""
