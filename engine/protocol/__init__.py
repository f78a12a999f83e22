"""The wire format and the rules that a device executes. The client imports it, so no NumPy."""
