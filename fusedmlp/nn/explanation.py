"""Where pickles of the first release look for what `explain` returns."""

from fusedmlp.explanation import ChainReport, Explanation

__all__ = ["ChainReport", "Explanation"]
