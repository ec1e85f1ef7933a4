"""The sets of networks that the benchmark knows. Imports no torch."""

import bisect
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fusedmlp.errors import InputError
from fusedmlp.latency.cases import Case, norm_parameters
from fusedmlp.shapes.family import (
    DEFAULT_DEPTHS,
    Family,
    equal_parameter_family,
    family_of,
    uniform,
)
from fusedmlp.shapes.shape import MAX_DEPTH, Shape, whole_number

DEFAULT_ROWS = {"cpu": (1, 256, 8_192), "cuda": (1, 256, 8_192, 262_144)}
DEFAULT_BLOCKS = (1, 2, 4, 8, 16, 32)
# A ReLU's second derivative is zero, so those who train on derivatives use these.
DEFAULT_ACTIVATIONS = {"eikonal": "softplus", "pinn": "tanh"}


@dataclass(frozen=True)
class Sweeps:
    """The sizes of the generated sweeps, named as the options of `fusedmlp bench` are."""

    params: int = 20_000
    inputs: int = 2
    outputs: int = 1
    depths: Sequence[int] | None = None
    min_width: int = 16
    round_to: int | None = None
    fixed_width: int = 64
    fixed_depth: int = 4
    widths: Sequence[int] = (16, 32, 64, 128, 256)
    block: str = "plain"

    @classmethod
    def around(cls, own: Shape, block: str) -> "Sweeps":
        """Networks that could take the place of `own`."""
        inputs, *hidden, outputs = own.sizes
        min_width = min(cls.min_width, max(hidden, default=1))
        budget = Case(own, 1, block=block).parameters
        return cls(budget, inputs, outputs, min_width=min_width, block=block)

    def shapes(self, chosen: Container[str]) -> tuple[list[tuple[str, Shape]], list[str]]:
        """Each shape with its sweep, and a note for each depth that is left out."""
        residual = self.block == "residual"
        depths = self.depths or (DEFAULT_BLOCKS if residual else DEFAULT_DEPTHS)
        shapes = []
        notes: dict[int, str] = {}
        for sweep, multiple in (("parameters", 1), ("rounded", self.round_to)):
            if multiple and "parameters" in chosen:
                sizes = self.params, self.inputs, self.outputs, depths
                within = residual_family if residual else equal_parameter_family
                family = within(*sizes, min_width=self.min_width, multiple=multiple)
                shapes += [(sweep, shape) for shape in family.shapes]
                for one in family.rejected:
                    notes.setdefault(one.depth, f"Depth {one.depth} is left out: {one.reason}.")
        grown = [("depth", self.fixed_width, depth) for depth in depths]
        grown += [("width", width, self.fixed_depth) for width in self.widths]
        build = residual_shape if residual else uniform
        for sweep, width, depth in grown:
            if sweep in chosen:
                shapes.append((sweep, build(self.inputs, width, depth, self.outputs)))
        return shapes, [notes[depth] for depth in sorted(notes)]


def residual_shape(inputs: int, width: int, blocks: int, outputs: int) -> Shape:
    blocks = whole_number(blocks, "a number of blocks", most=(MAX_DEPTH - 1) // 2)
    return uniform(inputs, width, 2 * blocks + 1, outputs)


def residual_family(
    budget: int, inputs: int, outputs: int, counts: Sequence[int], *, min_width: int, multiple: int
) -> Family:
    """For each count of blocks, the widest network within the budget, norms included."""

    def parameters(blocks: int, width: int) -> int:
        return width * (inputs + 1 + outputs) + outputs + blocks * 2 * width * (width + 2)

    def build(width: int, blocks: int) -> Shape:
        return residual_shape(inputs, width, blocks, outputs)

    possible = range(1, math.isqrt(budget) + 1)
    widths = {n: bisect.bisect(possible, budget, key=partial(parameters, n)) for n in counts}
    return family_of(budget, widths, build, min_width, multiple, norm_parameters)


def _network(
    source: str, sizes: Sequence[int], rows: Sequence[int], *activations: Any, **more: Any
) -> tuple[Case, Sequence[int]]:
    """The hidden activation may follow the rows, and then the last."""
    case = Case(Shape(sizes), 1, "float32", "inference", *activations, **more)
    return replace(case, source=source, sweep="real"), rows


# Default networks of public projects, at the row counts that those projects run.
_NERFACTO_ROWS = (2**18, 2**20)
_REAL_NETWORKS = (
    _network("nerfacto proposal", (10, 16, 1), _NERFACTO_ROWS, autocast=True),
    _network("nerfacto base", (32, 64, 16), _NERFACTO_ROWS, autocast=True),
    _network("nerfacto head", (63, 64, 64, 3), _NERFACTO_ROWS, "relu", "sigmoid", autocast=True),
    # Eight layers of 256, with the input concatenated after the fifth: two chains.
    _network("NeRF to skip", (63, *[256] * 5), (65_536,), "relu", "relu"),
    _network("NeRF from skip", (256 + 63, *[256] * 3), (65_536,), "relu", "relu"),
    # Its rows are a mesh's edges, so there is no default: these stand for a small and a large one.
    _network("MeshGraphNet", (384, 128, 128, 128), (10_000, 100_000), layer_norm=True),
    _network("SB3 DQN", (4, 64, 64, 2), (1, 32, 64)),
    _network("SB3 PPO", (4, 64, 64, 2), (1, 32, 64), "tanh"),
    _network("SB3 SAC", (14, 256, 256, 1), (1, 256)),
    _network("SB3 TD3", (14, 400, 300, 1), (1, 256)),
    _network("rsl_rl flat", (48, 128, 64, 32, 12), (1, 4_096, 24_576), "elu"),
    _network("rsl_rl rough", (235, 512, 256, 128, 12), (1, 4_096, 24_576), "elu"),
    _network("arXiv 2403.17607", (64, *[64] * 11, 64), (2**17,)),
)
_DERIVATIVE_NETWORKS = {
    "eikonal": (_network("NeuS", (39, *[256] * 8, 257), (65_536,), "softplus"),),
    "pinn": (
        _network("DeepXDE Burgers", (2, *[20] * 3, 1), (2_780,), "tanh"),
        _network("Burgers, 8 layers", (2, *[20] * 8, 1), (2_780,), "tanh"),
    ),
}


def real_cases(dtype: str, mode: str, rows: Sequence[int] | None = None) -> list[Case]:
    """The networks that people run in this mode, at their own row counts unless `rows` is given."""
    half = dtype != "float32"
    return [
        replace(case, rows=count, dtype=dtype, mode=mode, autocast=case.autocast and half)
        for case, usual_rows in _DERIVATIVE_NETWORKS.get(mode, _REAL_NETWORKS)
        for count in rows or usual_rows
    ]


def grid_cases(dtype: str, mode: str, rows: Sequence[int] | None = None) -> list[Case]:
    """nerfacto's hash grid and the network on it, for 4,096 rays of 48 points."""
    if dtype == "bfloat16":
        raise InputError("--sweep grid takes the dtypes float16 and float32")
    shape, half = Shape((32, 64, 16), bias=False), dtype == "float16"
    case = Case(shape, 1, dtype, mode, autocast=half, source="nerfacto", sweep="grid", grid=True)
    return [replace(case, rows=count) for count in rows or (196_608,)]
