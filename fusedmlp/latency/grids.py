"""A case's network behind nerfacto's hash grid: in plain PyTorch, and as tiny-cuda-nn's module."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fusedmlp.execution.encodings import encode
from fusedmlp.latency.cases import GRID, GRID_INPUTS, Case
from fusedmlp.tcnn.configs import describe

TCNN_ACTIVATIONS = {None: "None", "relu": "ReLU", "sigmoid": "Sigmoid", "tanh": "Tanh"}


def network_config(case: Case) -> dict[str, Any]:
    return {
        "otype": "FullyFusedMLP",
        "activation": TCNN_ACTIVATIONS[case.activation],
        "output_activation": TCNN_ACTIVATIONS[case.output_activation],
        "n_neurons": case.shape.sizes[1],
        "n_hidden_layers": case.shape.depth,
    }


def _arguments(case: Case) -> tuple[int, int, Any, Any]:
    return GRID_INPUTS, case.shape.sizes[-1], GRID, network_config(case)


class Field(nn.Module):
    """With one flat parameter in tiny-cuda-nn's layout, so that gradients can be compared."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        layout, _ = describe(*_arguments(case))
        self.parts = tuple(part._replace(first_parameter=0) for part in layout.parts)
        self.shapes = list(zip(case.shape.sizes[1:], case.shape.sizes, strict=False))
        self.sizes = [*(m * n for m, n in self.shapes), self.parts[0].parameters]
        # As large as trained values, and exact in fp16, to which tiny-cuda-nn rounds them.
        drawn = torch.empty(case.parameters).uniform_(-0.5, 0.5).half().float()
        self.params, self.activation = nn.Parameter(drawn), nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        *weights, table = self.params.split(self.sizes)
        x = encode(self.parts, x, table)
        for index, shape in enumerate(self.shapes):
            x = F.linear(self.activation(x) if index else x, weights[index].view(shape))
        return x


def module_of(library: ModuleType, case: Case, model: nn.Module) -> nn.Module:
    """With the values and the device of `model`."""
    options = {"dtype": torch.float32} if case.dtype == "float32" else {}
    (params,) = model.parameters()
    module = library.NetworkWithInputEncoding(*_arguments(case), **options).to(params.device)
    module.load_state_dict({"params": params})
    return module
