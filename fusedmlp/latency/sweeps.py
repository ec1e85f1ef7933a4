"""The sets of networks that the benchmark knows. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fusedmlp.latency.cases import Case
from fusedmlp.shapes.family import DEFAULT_DEPTHS, equal_parameter_family
from fusedmlp.shapes.shape import Shape

DEFAULT_BUDGET = 20_000
DEFAULT_INPUTS = 2
DEFAULT_OUTPUTS = 1
DEFAULT_ROWS = {"cpu": (1, 256, 8_192), "cuda": (1, 256, 8_192, 262_144)}
DEFAULT_FIXED_WIDTH = 64
DEFAULT_FIXED_DEPTH = 4
DEFAULT_WIDTHS = (16, 32, 64, 128, 256)
TENSOR_CORE_MULTIPLE = 16
# A ReLU's second derivative is zero, so those who train on derivatives use these.
DEFAULT_ACTIVATIONS = {"eikonal": "softplus", "pinn": "tanh"}


def uniform(inputs: int, width: int, depth: int, outputs: int) -> Shape:
    return Shape([inputs, *[width] * depth, outputs])


def default_cases(dtype: str, rows: Sequence[int]) -> list[Case]:
    """Inference in every generated sweep at its defaults, with widths exact and rounded."""
    family = partial(equal_parameter_family, DEFAULT_BUDGET, DEFAULT_INPUTS, DEFAULT_OUTPUTS)
    sized = partial(uniform, DEFAULT_INPUTS, outputs=DEFAULT_OUTPUTS)
    shapes = {
        "parameters": family().shapes,
        "rounded": family(multiple=TENSOR_CORE_MULTIPLE).shapes,
        "depth": [sized(DEFAULT_FIXED_WIDTH, depth) for depth in DEFAULT_DEPTHS],
        "width": [sized(width, DEFAULT_FIXED_DEPTH) for width in DEFAULT_WIDTHS],
    }
    return [
        Case(shape, count, dtype, sweep=sweep)
        for sweep, listed in shapes.items()
        for shape in listed
        for count in rows
    ]


@dataclass(frozen=True)
class _Network:
    source: str
    sizes: tuple[int, ...]
    rows: tuple[int, ...]
    activation: str = "relu"
    output_activation: str | None = None
    layer_norm: bool = False
    autocast: bool = False


# Default networks of public projects, at the row counts that those projects run.
_NERFACTO_ROWS = (2**18, 2**20)
_REAL_NETWORKS = (
    _Network("nerfacto proposal", (10, 16, 1), _NERFACTO_ROWS, autocast=True),
    _Network("nerfacto base", (32, 64, 16), _NERFACTO_ROWS, autocast=True),
    _Network("nerfacto head", (63, 64, 64, 3), _NERFACTO_ROWS, "relu", "sigmoid", autocast=True),
    # Eight layers of 256, with the input concatenated after the fifth: two chains.
    _Network("NeRF to skip", (63, *[256] * 5), (65_536,), "relu", "relu"),
    _Network("NeRF from skip", (256 + 63, *[256] * 3), (65_536,), "relu", "relu"),
    # Its rows are a mesh's edges, so there is no default: these stand for a small and a large one.
    _Network("MeshGraphNet", (384, 128, 128, 128), (10_000, 100_000), layer_norm=True),
    _Network("SB3 DQN", (4, 64, 64, 2), (1, 32, 64)),
    _Network("SB3 PPO", (4, 64, 64, 2), (1, 32, 64), "tanh"),
    _Network("SB3 SAC", (14, 256, 256, 1), (1, 256)),
    _Network("SB3 TD3", (14, 400, 300, 1), (1, 256)),
    _Network("rsl_rl flat", (48, 128, 64, 32, 12), (1, 4_096, 24_576), "elu"),
    _Network("rsl_rl rough", (235, 512, 256, 128, 12), (1, 4_096, 24_576), "elu"),
    _Network("arXiv 2403.17607", (64, *[64] * 11, 64), (2**17,)),
)
_DERIVATIVE_NETWORKS = {
    "eikonal": (_Network("NeuS", (39, *[256] * 8, 257), (65_536,), "softplus"),),
    "pinn": (
        _Network("DeepXDE Burgers", (2, *[20] * 3, 1), (2_780,), "tanh"),
        _Network("Burgers, 8 layers", (2, *[20] * 8, 1), (2_780,), "tanh"),
    ),
}


def real_cases(dtype: str, mode: str, rows: Sequence[int] | None = None) -> list[Case]:
    """The networks that people run in this mode, at their own row counts unless `rows` is given."""
    return [
        Case(
            Shape(network.sizes),
            count,
            dtype,
            mode,
            network.activation,
            network.output_activation,
            network.layer_norm,
            autocast=network.autocast and dtype != "float32",
            source=network.source,
            sweep="real",
        )
        for network in _DERIVATIVE_NETWORKS.get(mode, _REAL_NETWORKS)
        for count in rows or network.rows
    ]
