"""A saved result: its folder, the model in it, its answers for raw rows, and its exports."""
