"""Each kernel, with its launcher."""
