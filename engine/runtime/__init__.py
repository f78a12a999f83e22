"""The commit loop, which connects sessions to a bus and a store."""
