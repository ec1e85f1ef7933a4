"""What a candidate costs, how good it is, and which one is picked."""
