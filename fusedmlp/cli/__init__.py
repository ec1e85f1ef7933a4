"""One thin module per command, with their tables and plots."""
