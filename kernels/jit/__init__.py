"""The device functions that the kernels are made of."""
