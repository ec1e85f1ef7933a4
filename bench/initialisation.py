"""The table in docs/reference/initialisation.md: `python -m bench.initialisation`."""

import math

import torch

import fusedmlp

SHAPES = (138, 2), (52, 8), (24, 32), (17, 64)  # width and depth


def rmse(width: int, depth: int, init: str, steps: int = 1500) -> float:
    torch.manual_seed(0)
    model = fusedmlp.FusedMLP([2, *[width] * depth, 1], init=init)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(steps):
        shape = min((step + 1) / 75, (1 + math.cos(math.pi * step / steps)) / 2)
        adam.param_groups[0]["lr"] = min(0.03, 0.1 / depth) * shape
        x = torch.rand(128, 2) * 2 - 1
        adam.zero_grad()
        (model(x)[:, 0] - x.sum(1).exp()).square().mean().backward()
        adam.step()
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2)
    return (model(grid)[:, 0] - grid.sum(1).exp()).square().mean().sqrt().item()


if __name__ == "__main__":
    for init in ("default", "he", "looks_linear"):
        print(init, [f"{rmse(width, depth, init):.2g}" for width, depth in SHAPES])
