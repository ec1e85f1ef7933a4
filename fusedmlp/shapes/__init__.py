"""The counting core: exact integer arithmetic, without torch."""

from fusedmlp.shapes.config import read_config
from fusedmlp.shapes.family import equal_parameter_family
from fusedmlp.shapes.parsing import parse_count, parse_shape
from fusedmlp.shapes.published import published_model
from fusedmlp.shapes.resizing import plan_cut, plan_growth
from fusedmlp.shapes.transformer import Transformer, equal_size_transformers

__all__ = [
    "Transformer",
    "equal_parameter_family",
    "equal_size_transformers",
    "parse_count",
    "parse_shape",
    "plan_cut",
    "plan_growth",
    "published_model",
    "read_config",
]
