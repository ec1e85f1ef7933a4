"""What `explain` returns. Pickles name these classes by this module."""

from dataclasses import dataclass

from fusedmlp.shapes.shape import Shape


@dataclass(frozen=True)
class ChainReport:
    layers: tuple[str, ...]  # the names of its Linear layers, where the model has names for them
    sizes: tuple[int, ...]
    path: str  # "triton", "interpreter", "cpu-blocked" or "torch"
    reason: str

    def __str__(self) -> str:
        is_shape = len(self.sizes) > 1 and min(self.sizes) > 0
        shape = str(Shape(self.sizes)) if is_shape else "-".join(map(str, self.sizes))
        ends = " to ".join(dict.fromkeys(self.layers[:1] + self.layers[-1:]))
        where = f" (layer{'s' * (len(self.layers) > 1)} {ends})" if ends else ""
        return f"{shape}{where}: {self.path}, {self.reason}"


@dataclass(frozen=True, repr=False)
class Explanation:
    chains: tuple[ChainReport, ...]
    fused_layers: int
    total_layers: int

    @property
    def path(self) -> str:
        """Every path that was taken, joined by "+"."""
        return "+".join(dict.fromkeys(chain.path for chain in self.chains)) or "torch"

    def __repr__(self) -> str:
        count = f"{self.fused_layers} of {self.total_layers} layers fused"
        return "\n".join([count, *map(str, self.chains)])
