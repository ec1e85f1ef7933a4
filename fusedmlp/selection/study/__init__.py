"""Depth against width on known functions, and how smooth a target is."""
