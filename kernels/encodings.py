"""The one description of an input encoding, and of the work that its kernels do."""

from typing import Literal, NamedTuple

import torch


class Level(NamedTuple):
    """One resolution of a grid. All arithmetic on indices is modulo 2^32."""

    scale: float  # cells along an axis of the unit cube; exact in fp32
    start: int  # its first entry in the grid's table
    size: int  # entries
    hashed: bool  # a corner's terms are joined by exclusive or, and `size` is a power of two
    steps: tuple[int, ...]  # a corner's term for an axis is its coordinate times this


class Part(NamedTuple):
    """Encodes some neighbouring inputs into some neighbouring columns."""

    kind: str  # "grid", "harmonics", "frequency", "triangle", "blob" or "identity"
    inputs: int
    group: int  # columns for each level of a grid or each input; for harmonics, the degree
    levels: tuple[Level, ...] = ()
    blend: str = ""  # of a grid: "nearest", "linear" or "smoothstep"
    scale: float = 1.0  # of the identity
    offset: float = 0.0
    first_input: int = 0
    first_column: int = 0  # with the padding
    first_parameter: int = 0
    padding: int = 0  # columns of zeros after a grid, of ones before harmonics and after the rest

    @property
    def columns(self) -> int:
        """Without the padding."""
        groups = {"grid": len(self.levels), "harmonics": self.group}.get(self.kind, self.inputs)
        return groups * self.group

    @property
    def parameters(self) -> int:
        return sum([level.size for level in self.levels]) * self.group


class Layout(NamedTuple):
    """Parts side by side. They take the inputs in order, and may leave the last ones unused."""

    inputs: int
    columns: int
    parts: tuple[Part, ...]


Result = Literal["features", "input", "table"]


class Task(NamedTuple):
    """One gradient of ⟨upstream, Dᵏf(x)[direction]⟩, where f is a part and k is `order`.

    "features" is that by the upstream, which at order 0 is f(x) itself.
    """

    part: Part
    inputs: int  # the widths of the whole layout
    columns: int
    dtype: torch.dtype  # of the features and the upstream; all else is fp32
    result: Result
    order: int = 0

    def __str__(self) -> str:
        what = "forward pass" if self.result == "features" else f"gradient of the {self.result}"
        return f"{self.part.kind} encoding's {what}{' at second order' * self.order}"
