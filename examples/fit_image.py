"""Fit a picture with a coordinate network, fused, unfused and behind a hash grid.

    python examples/fit_image.py [PICTURE] [--steps 1000] [--size 192] [--out results/fit.png]

The default picture is the portrait of Grace Hopper that comes with Matplotlib.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor, nn

import fusedmlp
from fusedmlp import tcnn

OCTAVES = 7


def waves(places: Tensor) -> Tensor:
    """Each pixel's place as sines and cosines, without which a small MLP blurs detail."""
    angles = ((places[:, :, None] - 0.5) * math.pi * 2 ** torch.arange(OCTAVES)).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def hash_grid(pixels: int) -> nn.Module:
    """Learned features at 8 resolutions, the finest with a cell for each pixel."""
    grid = {"otype": "HashGrid", "n_levels": 8, "log2_hashmap_size": 12, "base_resolution": 4}
    grid["per_level_scale"] = (pixels / 4) ** (1 / 7)
    network = {"n_neurons": 64, "n_hidden_layers": 2, "output_activation": "Sigmoid"}
    # In fp16, the output's own gradient would vanish in a mean over this many pixels.
    return tcnn.NetworkWithInputEncoding(2, 3, grid, network, dtype=torch.float32)


class Trainer:
    def __init__(self, model: nn.Module, x: Tensor, steps: int) -> None:
        self.model, self.x, self.seconds = model, x, list[float]()
        self.optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)

    def step(self, x: Tensor, colours: Tensor) -> None:
        began = clock()
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            predicted = self.model(x)
        nn.functional.mse_loss(predicted.float(), colours).backward()
        self.optimizer.step()
        self.schedule.step()
        self.seconds.append(clock() - began)


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--size", type=int, default=192, help="the longer side, in pixels")
    parser.add_argument("--out", type=Path, default=Path("results/fit.png"))
    options = parser.parse_args()
    if min(options.steps, options.size) < 1:
        parser.error("--steps and --size must be at least 1")
    try:
        picture = Image.open(options.picture or cbook.get_sample_data("grace_hopper.jpg"))
        options.out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    picture = picture.convert("RGB")
    picture.thumbnail((options.size, options.size))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    colours = torch.tensor(np.array(picture) / 255, dtype=torch.float32).view(-1, 3).to(device)
    places = torch.cartesian_prod(*(torch.linspace(0, 1, size) for size in picture.size[::-1]))
    x = waves(places).to(device)
    batch = 2**18 if device == "cuda" else 2**12
    torch.manual_seed(0)
    model = fusedmlp.FusedMLP(
        [4 * OCTAVES, *[64] * 6, 3], output_activation="sigmoid", init="he", device=device
    )
    trainers = {
        "fused": Trainer(model, x, options.steps),
        "unfused": Trainer(fusedmlp.unfuse(copy.deepcopy(model)), x, options.steps),
        "grid": Trainer(hash_grid(max(picture.size)), places.to(device), options.steps),
    }
    for _ in range(options.steps):
        chosen = torch.randint(len(x), (batch,), device=device)
        for trainer in trainers.values():
            trainer.step(trainer.x[chosen], colours[chosen])

    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{batch:,} pixels per step on {hardware}")
    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
        print(fusedmlp.explain(model, x[chosen]))
    panels = [colours]
    for name, trainer in trainers.items():
        with torch.no_grad():
            panels.append(trainer.model(trainer.x).float())
        psnr = -10 * (panels[-1] - colours).square().mean().log10()
        size = sum(each.numel() for each in trainer.model.parameters())
        spent = statistics.median(trainer.seconds) * 1e3
        print(f"{name:8} {spent:.2f} ms per step, {psnr:.1f} dB, {size:,} parameters")
    sheet = torch.cat([each.view(picture.height, picture.width, 3) for each in panels], dim=1)
    Image.fromarray((sheet * 255).round().byte().cpu().numpy()).save(options.out)
    print(f"saved {options.out}: the original, then the fits in that order")


if __name__ == "__main__":
    main()
