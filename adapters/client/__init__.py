"""The device client, which is also the distribution `armful-client`. It never imports NumPy."""
