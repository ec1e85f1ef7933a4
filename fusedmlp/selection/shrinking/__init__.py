"""Making a trained MLP smaller, with the trials and the report of `select`."""
