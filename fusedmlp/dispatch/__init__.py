"""From a call to a plan, and from a plan to launches: in eager code and under torch.compile."""
