"""Training the candidates: which trials to run, where, and what is kept of them."""
