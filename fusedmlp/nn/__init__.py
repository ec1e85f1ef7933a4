"""The drop-in module: finding chains, planning them, and running the plan."""
