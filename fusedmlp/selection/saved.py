"""Where released pickles look for what `fusedmlp.load` returns."""

from fusedmlp.deployment.saved import PredictionWarning, Saved

__all__ = ["PredictionWarning", "Saved"]
