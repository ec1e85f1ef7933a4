"""The public name of `count_checkpoint`, which lives in fusedmlp.counting."""

from fusedmlp.counting.checkpoints import Checkpoint, count_checkpoint

__all__ = ["Checkpoint", "count_checkpoint"]
