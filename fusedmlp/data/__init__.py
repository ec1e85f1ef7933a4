"""Files to tables, and tables to arrays. Nothing here imports torch."""
