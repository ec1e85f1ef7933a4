"""What the benchmarks need of dispatch. None of it is public."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from fusedmlp.dispatch import planning
from fusedmlp.dispatch.backend import changed, settings
from fusedmlp.kernels import compat, devices
from fusedmlp.kernels.configurations import Configuration
from fusedmlp.nn import chains
from fusedmlp.trust.choosing import offered
from fusedmlp.trust.trust import device_for

__all__ = ["Configuration", "configurations", "launch_left_out", "pinned"]


def configurations(model: nn.Module, x: Tensor) -> list[Configuration]:
    """Those on offer for the first kernel of a Sequential that starts with a chain."""
    steps = chains.find_steps(compat.children(model))
    device = device_for(x.device, settings.now)
    if isinstance(device, str) or not steps or not isinstance(steps[0], chains.Run):
        return []
    pairs = compat.weights_and_biases(steps[0].linears)
    autocast = planning.autocast_dtype(x.device.type)
    call = planning.describe(
        planning.facts_of(x),
        [None if each is None else planning.facts_of(each) for each in pairs],
        steps[0].activations,
        autocast,
        torch.is_grad_enabled(),
    )
    pieces = (
        [] if isinstance(call, str) else planning.cut(call, autocast=bool(autocast), for_speed=True)
    )
    first = next((piece.call for piece in pieces if piece.call), None)
    return offered(first, device, x.shape[:-1].numel()) if first else []


def pinned(configuration: Configuration) -> AbstractContextManager[None]:
    """Use this configuration and no other. It is still checked at first use."""
    return changed(pinned=configuration)


def launch_left_out() -> AbstractContextManager[None]:
    """CPU tensors take the whole host path of an H100, and outputs are left unwritten."""
    return changed(stand_in=devices.absent(90))
