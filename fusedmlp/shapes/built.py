"""The count of a transformer of any design, as taken from the model and not from a formula."""

from dataclasses import dataclass

from fusedmlp.shapes.transformer import Totals


@dataclass(frozen=True, kw_only=True)
class BuiltTransformer(Totals):
    """It reads like a Transformer, but its sizes cannot be changed."""

    architecture: str  # the class in `transformers`
    layers: int
    width: int
    attention: int
    mlp: int  # with every expert and the routers
    embedding: int
    other: int
    experts: int = 0  # in each layer that has them
    experts_per_token: int | None = None
    active_parameters: int | None  # None for experts whose routing could not be read
    flop_per_token: int | None  # None unless a token passes once through one stack of layers
