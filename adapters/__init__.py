"""The adapters: everything that does I/O."""
