"""Tools for plugin authors: `armful check`, `armful policies` and `armful new-plugin`."""
