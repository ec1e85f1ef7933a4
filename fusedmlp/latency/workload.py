"""A case made real: its network, its data, and the step that is timed."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fusedmlp
from fusedmlp.latency.cases import GRID_INPUTS, Case
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.latency.grids import Field

# An inference step returns the output; a training step, the output and each parameter's gradient.
Step = Callable[[], Tensor | tuple[Tensor, ...]]

# Inputs rotate through enough buffers to overflow a last-level cache (50 MB on an H100).
_ROTATED_BYTES = 128 * 2**20
_MOST_BUFFERS = 8
_VISCOSITY = 0.1  # large enough that the check would see a wrong second derivative


@dataclass(frozen=True)
class Workload:
    case: Case
    device: torch.device
    model: nn.Sequential  # plain PyTorch
    inputs: tuple[Tensor, ...]
    output_gradient: Tensor | None

    def copy_of_model(self) -> nn.Sequential:
        return copy.deepcopy(self.model)

    def autocast(self) -> AbstractContextManager[object]:
        if not self.case.autocast:
            return nullcontext()
        # Graph capture does not allow the cache of cast weights, and one pass has no use for it.
        return torch.autocast(self.device.type, resolve_dtype(self.case.dtype), cache_enabled=False)

    def step(
        self,
        model: Callable[[Tensor], Tensor],
        parameters: Sequence[Tensor],
        x: Tensor,
        output_gradient: Tensor | None,
    ) -> Step:
        def under_autocast(x: Tensor) -> Tensor:
            with self.autocast():
                return model(x)

        forward = under_autocast if self.case.autocast else model
        if output_gradient is None:
            return partial(forward, x)
        row_weights = output_gradient[:, 0]

        def train() -> tuple[Tensor, ...]:
            output = forward(x)
            # Detached: a live autograd graph would tie the next step to this one's stream.
            return output.detach(), *torch.autograd.grad(output, parameters, output_gradient)

        def train_on_derivatives() -> tuple[Tensor, ...]:
            points = x.detach().requires_grad_()
            output = forward(points)
            losses = _RESIDUALS[self.case.mode](output[:, 0], points).square()
            return output.detach(), *torch.autograd.grad(
                (output, losses), parameters, (output_gradient, row_weights)
            )

        return train_on_derivatives if self.case.order else train

    def steps(
        self, model: Callable[[Tensor], Tensor], parameters: Iterable[Tensor]
    ) -> tuple[Step, ...]:
        """One step for each input buffer."""
        listed = list(parameters)
        return tuple(self.step(model, listed, x, self.output_gradient) for x in self.inputs)


def _derivative(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)[0]


def _eikonal(distance: Tensor, points: Tensor) -> Tensor:
    """A signed distance has a gradient of length 1."""
    return torch.linalg.vector_norm(_derivative(distance, points), dim=1) - 1


def _burgers(u: Tensor, points: Tensor) -> Tensor:
    """u_t + u·u_x − ν·u_xx, where the first input is the place and the last is the time."""
    slopes = _derivative(u, points)
    u_x, u_t = slopes[:, 0], slopes[:, -1]
    return u_t + u * u_x - _VISCOSITY * _derivative(u_x, points)[:, 0]


_RESIDUALS = {"eikonal": _eikonal, "pinn": _burgers}


def build_workload(case: Case, device: torch.device) -> Workload:
    """The same case always gets the same numbers, and the caller's random state is left alone."""
    stored = resolve_dtype(case.stored_dtype)
    model = _network(case).to(device, stored).train(case.training)
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=device)
    size = (case.rows, GRID_INPUTS if case.grid else case.shape.sizes[0])
    buffers = min(_MOST_BUFFERS, math.ceil(_ROTATED_BYTES / (math.prod(size) * stored.itemsize)))
    inputs = tuple(draw(size, dtype=stored) for _ in range(buffers))
    if case.grid:
        inputs = tuple(each.uniform_(generator=generator) for each in inputs)
    output_gradient = None
    if case.training:
        members = (case.members,) if case.members else ()
        outputs = (*members, case.rows, case.shape.sizes[-1])
        output_gradient = draw(outputs, dtype=resolve_dtype(case.dtype))
        # Small enough that a sum over the rows stays finite in float16, yet not subnormal there.
        output_gradient *= case.rows**-0.25
    return Workload(case, device, model, inputs, output_gradient)


class _Block(nn.Module):
    def __init__(self, up: nn.Linear, activation: nn.Module, down: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(up.in_features)
        self.up, self.activation, self.down = up, activation, down
        nn.init.normal_(self.norm.weight, mean=1, std=0.1)
        nn.init.normal_(self.norm.bias, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.activation(self.up(self.norm(x))))


class _Members(nn.Module):
    """As PETS writes an ensemble's layer. Each member has the Linear's units in another order."""

    def __init__(self, linear: nn.Linear, members: int) -> None:
        super().__init__()
        shifts = range(members)
        self.weight = nn.Parameter(torch.stack([linear.weight.T.roll(k, 1) for k in shifts]))
        self.bias = nn.Parameter(torch.stack([linear.bias.roll(k)[None] for k in shifts]))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


def _in_blocks(layers: list[Any]) -> list[nn.Module]:
    """The Linear layers of a plain network, as a stem, blocks and a head."""
    starts = range(2, len(layers) - 2, 4)
    return [layers[0], *(_Block(*layers[at : at + 3]) for at in starts), *layers[starts[-1] + 4 :]]


def _network(case: Case) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        if case.grid:
            return nn.Sequential(Field(case))
        layers = list(
            fusedmlp.FusedMLP(
                case.shape.sizes,
                activation=case.activation,
                output_activation=case.output_activation,
                bias=case.shape.bias,
                init="he",
            )
        )
        for layer in layers:
            # He leaves biases at zero, where a path that dropped them would pass the check.
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.normal_(layer.bias, std=0.1)
        if case.block == "residual":
            layers = _in_blocks(layers)
        elif case.members:
            layers = [_Members(x, case.members) if isinstance(x, nn.Linear) else x for x in layers]
        elif case.dropout:
            for at in range(2 * case.shape.depth, 0, -2):
                layers.insert(at, nn.Dropout(case.dropout))
        if case.layer_norm:
            layers.append(nn.LayerNorm(case.shape.sizes[-1]))
    return nn.Sequential(*layers)
