"""Reading and validating the config."""
