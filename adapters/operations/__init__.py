"""Operator queries and commands, as data, for the CLI and the HTTP API."""
