"""Train a classifier of handwritten digits twice, plain and fused, and compare the two.

    python examples/digits.py [--steps 120] [--autocast]

Without a GPU the same kernels run in Triton's interpreter, slowly and without bf16.
The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fusedmlp

BATCH, HELD_OUT = 128, 360


def digits(device: str) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Pixels and labels, for training and for testing."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(pixels / 16, dtype=torch.float32)[order].to(device)
    y = torch.tensor(labels)[order].to(device)
    return (x[HELD_OUT:], y[HELD_OUT:]), (x[:HELD_OUT], y[:HELD_OUT])


def classifier(seed: int) -> nn.Sequential:
    """The seed also decides the batches of the training that follows."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def loss(model: nn.Module, x: Tensor, y: Tensor, autocast: bool) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        return nn.functional.cross_entropy(model(x), y)


def train(model: nn.Module, x: Tensor, y: Tensor, steps: int, autocast: bool) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randint(len(x), (steps, BATCH)).to(x.device):
        optimizer.zero_grad()
        loss(model, x[batch], y[batch], autocast).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return (model(x).argmax(1) == y).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--autocast", action="store_true", help="compute in bf16; needs a GPU")
    given = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        if given.autocast:
            parser.error("--autocast needs a GPU")
        os.environ["TRITON_INTERPRET"] = "1"
    training, test = digits(device)

    plain = classifier(seed=0).to(device)
    train(plain, *training, given.steps, given.autocast)
    print(f"plain: {accuracy(plain, *test):.1%} of {HELD_OUT} unseen digits")

    fused = fusedmlp.fuse(classifier(seed=0).to(device))
    # The default backend would be free to choose PyTorch. This one must use the kernels.
    with fusedmlp.backend("triton", strict=True):
        print(fusedmlp.explain(fused, training[0][:BATCH]))
        train(fused, *training, given.steps, given.autocast)
        print(f"fused: {accuracy(fused, *test):.1%} of {HELD_OUT} unseen digits")


if __name__ == "__main__":
    main()
