"""What to measure: a network, a row count, a dtype and a mode. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.latency.records import Result
from fusedmlp.shapes.shape import Shape

DEFAULT_SECONDS = 0.2  # of timed calls behind each result
# nerfacto's hash grid, which gives 32 features.
GRID = {"otype": "HashGrid", "n_levels": 16, "per_level_scale": 1.381912879967776}
GRID_INPUTS, _GRID_PARAMETERS = 3, 12_196_240


@dataclass(frozen=True)
class Case:
    shape: Shape
    rows: int
    dtype: str = "float32"
    mode: str = "inference"
    activation: str = "relu"
    output_activation: str | None = None
    layer_norm: bool = False  # after the last layer
    autocast: bool = False  # float32 weights and inputs, computed in `dtype`
    source: str | None = None
    sweep: str = "shapes"
    block: str = "plain"  # or "residual", as in `norm_parameters`
    dropout: float = 0.0  # after each hidden layer of a plain network
    members: int = 0  # of an ensemble of plain networks, which share their input
    grid: bool = False  # GRID comes before the network

    @property
    def training(self) -> bool:
        return self.mode != "inference"

    @property
    def order(self) -> int:
        """Of the highest derivative by the input that its loss holds."""
        return {"eikonal": 1, "pinn": 2}.get(self.mode, 0)

    @property
    def stored_dtype(self) -> str:
        return "float32" if self.autocast else self.dtype

    @property
    def parameters(self) -> int:
        norms = norm_parameters(self.shape) if self.block == "residual" else 0
        norms += 2 * self.shape.sizes[-1] if self.layer_norm else 0
        table = _GRID_PARAMETERS if self.grid else 0
        return self.shape.parameters * (self.members or 1) + norms + table

    def result(self, implementation: str, **measured: Any) -> Result:
        described = {name: value for name, value in vars(self).items() if name != "shape"}
        return Result(
            sizes=self.shape.sizes,
            bias=self.shape.bias,
            parameters=self.parameters,
            implementation=implementation,
            **described,
            **measured,
        )


def case_of(result: Result) -> Case:
    """The case that a result measured. Results that can be compared have equal cases."""
    names = Case.__dataclass_fields__
    return Case(**{name: getattr(result, name) for name in names})


def norm_parameters(shape: Shape) -> int:
    """Of a Linear stem, blocks of x + Linear(activation(Linear(LayerNorm(x)))), and a head."""
    if shape.depth < 3 or shape.depth % 2 == 0 or len(set(shape.sizes[1:-1])) > 1:
        raise InputError(
            f"{shape} is no residual network, in which n blocks make 2n + 1 hidden layers of one "
            "width; 32-128x17-4 has 8 blocks"
        )
    return shape.depth // 2 * 2 * shape.sizes[1]


def element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
