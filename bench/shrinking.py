"""How much quality `shrink` keeps at half the parameters, beside pruning and training afresh.

    python -m bench.shrinking [classes] [picture]

It trains two originals, and prints the table in docs/reference/shrinking.md. Needs scikit-learn and
Pillow.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fusedmlp
from fusedmlp.deployment.activations import Activations
from fusedmlp.selection.shrinking.distilling import REFIT_ROWS
from fusedmlp.selection.shrinking.plans import plans_within
from fusedmlp.selection.shrinking.refit import refit
from fusedmlp.selection.trials.optimizer import schedule
from fusedmlp.shapes.shape import Shape

TEST_ROWS = 20_000


@dataclass(frozen=True)
class Task:
    """The last TEST_ROWS rows are for scoring alone."""

    shape: Shape
    x: Tensor
    y: Tensor
    steps: int
    batch_size: int
    rate: float

    def score(self, model: nn.Module) -> str:
        with torch.no_grad():
            outputs, y = model(self.x[-TEST_ROWS:]), self.y[-TEST_ROWS:]
        if y.is_floating_point():
            return f"{-10 * F.mse_loss(outputs, y).log10():.2f} dB"
        return f"{(outputs.argmax(dim=1) == y).float().mean():.2%}"

    def train(self, model: nn.Module, steps: int) -> nn.Module:
        loss: Callable[..., Tensor] = F.mse_loss if self.y.is_floating_point() else F.cross_entropy
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(1, steps + 1):
            rows = torch.randint(len(self.x) - TEST_ROWS, (self.batch_size,))
            optimizer.param_groups[0]["lr"] = self.rate * schedule(step, steps)
            optimizer.zero_grad()
            loss(model(self.x[rows]), self.y[rows]).backward()
            optimizer.step()
        return model


def classes() -> Task:
    """Each of 250 classes is two Gaussian clouds, so that no linear model can part them."""
    centres, cloud = torch.randn(500, 40), torch.randint(500, (220_000,))
    x = centres[cloud] + torch.randn(len(cloud), 40)
    return Task(Shape([40, 1024, 1024, 250]), x, cloud % 250, 1500, 256, 2e-3)


def picture() -> Task:
    """The colours of scikit-learn's china.jpg, from sines and cosines of a pixel's place."""
    from sklearn.datasets import load_sample_image

    colours = torch.tensor(load_sample_image("china.jpg") / 255, dtype=torch.float32)
    grid = torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in colours.shape[:2]))
    angles = (grid[:, :, None] * math.pi / 2 * 2 ** torch.arange(10)).flatten(1)
    x, order = torch.cat([angles.sin(), angles.cos()], dim=1), torch.randperm(len(grid))
    return Task(Shape([40, 256, 256, 3]), x[order], colours.view(-1, 3)[order], 8000, 512, 5e-3)


def fresh(shape: Shape) -> nn.Sequential:
    return Activations().network(shape, "cpu")


@torch.no_grad()
def pruned(original: nn.Sequential, shape: Shape) -> nn.Sequential:
    """Keep the units with the largest product of incoming and outgoing weight norms."""
    linears = [layer for layer in original if isinstance(layer, nn.Linear)]
    kept = [torch.arange(shape.sizes[0])]
    for before, after, width in zip(linears, linears[1:], shape.sizes[1:], strict=False):
        kept.append((before.weight.norm(dim=1) * after.weight.norm(dim=0)).topk(width).indices)
    kept.append(torch.arange(shape.sizes[-1]))
    model = fresh(shape)
    for place, old in enumerate(linears):
        weight, bias = model[2 * place].parameters()
        weight.copy_(old.weight[kept[place + 1]][:, kept[place]])
        bias.copy_(old.bias[kept[place + 1]])
    return model


def compare(task: Task, original: nn.Sequential) -> dict[str, str]:
    tenth, x, y = task.steps // 10, task.x[:-TEST_ROWS], task.y[:-TEST_ROWS]
    started = time.process_time()
    result = fusedmlp.shrink(
        original, (x, y), to="50%", steps=tenth, batch_size=task.batch_size, device="cpu"
    )
    seconds = time.process_time() - started
    assert result.model is not None
    shape = result.choice.shape
    # Pruning cannot drop a layer, so it gets the best shape of the original's depth.
    whole = [one for one in result.candidates if one.shape.depth == task.shape.depth]
    same_depth = min(whole, key=lambda one: (one.shape != shape, one.error)).shape
    plans = plans_within(task.shape, task.shape.parameters // 2)
    refitted = fresh(shape)
    refitted.load_state_dict(
        refit(original, x[:REFIT_ROWS], [p for p in plans if p.shape == shape])[0]
    )
    return {
        "Shape that `shrink` picked": str(shape),
        "`shrink`, a tenth of the steps": task.score(result.model),
        "Its refit alone": task.score(refitted),
        "Shape that was pruned": str(same_depth),
        "Pruned by magnitude": task.score(pruned(original, same_depth)),
        "Pruned, then a tenth of the steps": task.score(
            task.train(pruned(original, same_depth), tenth)
        ),
        "From scratch, a tenth of the steps": task.score(task.train(fresh(shape), tenth)),
        "From scratch, all the steps": task.score(task.train(fresh(shape), task.steps)),
        "CPU time of `shrink`, all candidates": f"{seconds:.0f} s",
    }


def measure(task: Task) -> dict[str, str]:
    original, started = fresh(task.shape), time.process_time()
    task.train(original, task.steps)
    trained = {"CPU time of the original's training": f"{time.process_time() - started:.0f} s"}
    return {"Original": task.score(original), **compare(task, original), **trained}


def main() -> None:
    tasks = {"classes": classes, "picture": picture}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=" or ".join(tasks))
    names = parser.parse_args().tasks or list(tasks)
    if not set(names) <= tasks.keys():
        parser.error(f"the tasks are {' and '.join(tasks)}")
    torch.set_num_threads(1)
    columns = []
    for name in names:
        torch.manual_seed(0)
        columns.append(measure(tasks[name]()))
    print(f"| | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    main()
