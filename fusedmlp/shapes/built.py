"""Where released pickles look for `BuiltTransformer`."""

from fusedmlp.shapes.transformer import BuiltTransformer

__all__ = ["BuiltTransformer"]
