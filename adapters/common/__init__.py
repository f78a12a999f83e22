"""Broker settings, files and terminal output, for every other adapter."""
