"""What `explain` returns. Pickles name these classes by this module."""

from dataclasses import dataclass
from typing import Any

from fusedmlp.shapes.shape import Shape

KERNEL_PATHS = ("triton", "interpreter")


@dataclass(frozen=True)
class ChainReport:
    layers: tuple[str, ...]  # the names of its Linear layers, where the model has names for them
    sizes: tuple[int, ...]
    path: str  # "triton", "interpreter", "cpu-blocked" or "torch"
    reason: str
    tiles: str = ""  # of its kernels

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release kept no counts."""
        own = [(len(chain.sizes) - 1, chain.path in KERNEL_PATHS) for chain in state["chains"]]
        fused, total = sum(count for count, kernel in own if kernel), sum(n for n, _ in own)
        self.__dict__.update({"fused_layers": fused, "total_layers": total, **state})

    @property
    def path(self) -> str:
        """Every path that was taken, joined by "+"."""
        return "+".join(dict.fromkeys(chain.path for chain in self.chains)) or "torch"

    def __repr__(self) -> str:
        count = f"{self.fused_layers} of {self.total_layers} layers fused"
        return "\n".join([count, *map(str, self.chains)])
