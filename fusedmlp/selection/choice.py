"""Where released pickles look for `Candidate`."""

from fusedmlp.selection.scoring.choice import Candidate

__all__ = ["Candidate"]
