"""A record as text or as a picture."""
