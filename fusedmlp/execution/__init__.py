"""Running a chain, by kernels or by PyTorch, and differentiating it."""
