"""Counting the parameters of modules and checkpoints. Imports nothing that runs a kernel."""
