"""Saved weights as a module."""

import torch
from torch import Tensor, nn

from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.scaling import Scaling, Weights
from fusedmlp.shapes.shape import Shape


class ScaledModel(nn.Module):
    """A network between the scaling that could not be folded into it. Raw float64 in and out."""

    input_offset: Tensor
    input_scale: Tensor
    output_scale: Tensor
    output_offset: Tensor

    def __init__(self, network: nn.Sequential, scaling: Scaling) -> None:
        super().__init__()
        self.network = network
        device = next(network.parameters()).device
        for name, values in vars(scaling).items():
            self.register_buffer(name, torch.tensor(values, device=device))

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x.double() - self.input_offset) * self.input_scale
        y = self.network(scaled.to(next(self.network.parameters()).dtype))
        return y.double() * self.output_scale + self.output_offset


def plain_network(
    shape: Shape,
    weights: Weights,
    dtype: torch.dtype,
    device: torch.device,
    activations: Activations,
) -> nn.Sequential:
    """What a user without this package would build."""
    model = activations.network(shape, "meta")
    own = {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}
    model.load_state_dict(own, assign=True)
    return model.eval()
