"""Files, data frames and arrays, each turned into a Table."""
