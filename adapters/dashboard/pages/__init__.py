"""One module for each page or group of forms. Each has a `router`."""
