"""Solve Burgers' equation with a physics-informed network, fused and unfused, and plot the result.

    python examples/burgers.py [--steps 2000] [--points 1024] [--out results/burgers.png]

The equation is u_t + u·u_x = ν·u_xx. Two shocks meet and merge, and the exact solution is known.
Without a GPU both networks run in PyTorch.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusedmlp

VISCOSITY, DURATION = 0.05, 1.5


def exact(points: Tensor) -> Tensor:
    """At rows of (x, t), by the Cole-Hopf transform."""
    x, t = points.detach().T[:, :, None]
    speeds, offsets = points.new_tensor([[1, 0, -1], [-0.5, 0, -0.5]])
    exponents = (offsets - speeds * x + speeds**2 * t / 2) / (2 * VISCOSITY)
    return (speeds * exponents.softmax(1)).sum(1)


def draw_points(count: int, device: str) -> Tensor:
    """The first quarter lies where the solution is given: at t = 0, and at x = ±1."""
    points = torch.rand(count, 2) * torch.tensor([2, DURATION]) - torch.tensor([1, 0])
    points[: count // 8, 1] = 0
    points[count // 8 : count // 4, 0].sign_()
    return points.to(device).requires_grad_()


def network(device: str) -> nn.Module:
    return fusedmlp.FusedMLP([2, 20, 20, 20, 1], activation="tanh", device=device)


def loss(model: nn.Module, points: Tensor, given: Tensor) -> Tensor:
    """Ordinary autograd: nothing here knows that the model is fused."""
    u = model(points)[:, 0]
    (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    u_x, u_t = first.T
    (second,) = torch.autograd.grad(u_x.sum(), points, create_graph=True)
    residual = u_t + u * u_x - VISCOSITY * second[:, 0]
    return residual.square().mean() + (u[: len(given)] - given).square().mean()


def training(model: nn.Module, points: Tensor, steps: int) -> Iterator[float]:
    """Yields each step's seconds."""
    given = exact(points[: len(points) // 4])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss(model, points, given).backward()
        optimizer.step()
        schedule.step()
        if points.is_cuda:
            torch.cuda.synchronize()
        yield time.perf_counter() - began


def grid(side: int, device: str) -> Tensor:
    axes = torch.linspace(-1, 1, side), torch.linspace(0, DURATION, side)
    return torch.cartesian_prod(*axes).to(device)


@torch.no_grad()
def relative_error(model: nn.Module, points: Tensor) -> float:
    return float((model(points)[:, 0] - exact(points)).norm() / exact(points).norm())


@torch.no_grad()
def plot(models: dict[str, nn.Module], device: str, out: Path, side: int = 151) -> None:
    points = grid(side, device)
    truth = exact(points).view(side, side).cpu()
    found = {name: model(points).view(side, side).cpu() for name, model in models.items()}
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    field, error, cuts = figure.subplots(1, 3)
    for axes, title, values, colours in (
        (field, "u, from the fused network", found["fused"], "RdBu_r"),
        (error, "its error", (found["fused"] - truth).abs(), "magma"),
    ):
        extent = (-1, 1, 0, DURATION)
        figure.colorbar(
            axes.imshow(values.T, colours, origin="lower", extent=extent, aspect="auto")
        )
        axes.set(title=title, xlabel="x", ylabel="t")
    x, times = torch.linspace(-1, 1, side), [0, side // 2, side - 1]
    for name, values, style in (
        ("exact", truth, {"color": "0.8", "linewidth": 5}),
        ("fused", found["fused"], {"color": "C3"}),
        ("unfused", found["unfused"], {"color": "C0", "linestyle": ":"}),
    ):
        cuts.plot(x, values[:, times], **style)[0].set_label(name)
    cuts.set(title=f"at t = 0, {DURATION / 2} and {DURATION}", xlabel="x", ylabel="u")
    cuts.legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--out", type=Path, default=Path("results/burgers.png"))
    options = parser.parse_args()
    if options.steps < 1 or options.points < 8:
        parser.error("there must be at least 1 step and 8 points")
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    points, fused = draw_points(options.points, device), network(device)
    models = {"fused": fused, "unfused": fusedmlp.unfuse(copy.deepcopy(fused))}
    in_turn = zip(*(training(each, points, options.steps) for each in models.values()), strict=True)
    medians = torch.tensor(list(in_turn)).median(0).values
    for (name, model), median in zip(models.items(), medians, strict=True):
        error = relative_error(model, grid(101, device))
        print(f"{name:8} {median * 1e3:.2f} ms per step, relative error {error:.2%}")
    print(fusedmlp.explain(fused, points))
    plot(models, device, options.out)
    print(f"saved {options.out}")


if __name__ == "__main__":
    main()
