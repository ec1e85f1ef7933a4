"""Train an ordinary nn.Sequential on handwritten digits, fuse it, and compare the predictions.

    python examples/digits.py

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn

import fusedmlp


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # the same kernel, run slowly
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x = torch.tensor(pixels / 16, dtype=torch.float32)[order].to(device)
    y = torch.tensor(labels)[order].to(device)
    train, test = slice(360, None), slice(360)

    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[train]), y[train]).backward()
        optimizer.step()

    with torch.no_grad():
        before = model(x[test]).argmax(1)
        fusedmlp.fuse(model)
        # The default backend would be free to choose PyTorch. This one must use the kernel.
        with fusedmlp.backend("triton", strict=True):
            after = model(x[test]).argmax(1)
            print(fusedmlp.explain(model, x[test]))
    print(f"test accuracy: {(after == y[test]).float().mean():.1%}")
    print(f"same predictions: {(after == before).sum()} of {len(after)}")
    if not torch.equal(after, before):
        raise SystemExit("the fused model disagrees with the original")


if __name__ == "__main__":
    main()
