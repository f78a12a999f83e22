"""Hosting apps: a device holds a few arms and serves one per step."""
