"""Saved weights as a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedmlp.data.table import listing
from fusedmlp.deployment.activations import Activations
from fusedmlp.deployment.scaling import Scaling, Weights
from fusedmlp.errors import InputError
from fusedmlp.shapes.shape import Shape
from fusedmlp.wording import plural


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


def guard_width(model: Any, names: Sequence[str]) -> None:
    """Make the model say what it takes, when it is given something of another width."""
    model.width = len(names)
    model.wrong_width = (
        f"the model takes {plural(len(names), 'input')} ({listing(names, 8)}); give raw rows to "
        "predict, or select with as_numbers=True (--as-numbers) to take each column as it stands"
    )
    model.register_forward_pre_hook(_check_width)


# Pickles name this function, and TorchScript compiles it.
def _check_width(model, given: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    if len(given) > 0 and given[0].shape[-1] != model.width:
        raise InputError(f"the input has a width of {given[0].shape[-1]}, but {model.wrong_width}")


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
