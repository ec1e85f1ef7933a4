"""One trial: a shape, a learning rate and a seed, trained by the recipe that all share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.compat import is_out_of_memory
from fusedmlp.data.dataset import blocks
from fusedmlp.deployment.activations import activation_module
from fusedmlp.deployment.model import plain_network
from fusedmlp.deployment.scaling import Weights
from fusedmlp.dispatch.backend import repeatable
from fusedmlp.kernels.activations import Sine
from fusedmlp.latency.environment import resolve_dtype
from fusedmlp.nn.module import FusedMLP
from fusedmlp.selection.deadline import Deadline, now
from fusedmlp.selection.scoring.quality import Problem
from fusedmlp.selection.scoring.sampling import Sample
from fusedmlp.selection.settings import Recipe
from fusedmlp.selection.trials.optimizer import FlatAdam, schedule, usual_learning_rate
from fusedmlp.shapes.shape import Shape

DIVERGED = "diverged"
_MOST_ACTIVATIONS = {"cpu": 2**24, "cuda": 2**28}  # a larger batch is summed in parts
# The best of these checkpoints is kept. Small noisy data sets overfit within the first few.
_CHECKPOINTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


@dataclass(frozen=True)
class Trial:
    shape: Shape
    learning_rate: float
    steps: int
    seed: int


@dataclass(frozen=True)
class Outcome:
    """Validation error in the deployed dtype, and float32 weights for scaled inputs."""

    error: float
    loss: float
    seconds: float
    weights: Weights | None = None
    failure: str | None = None
    noise: float = 0  # the standard error of `error`, from the sample of rows
    lasting: bool = True  # whether a failure would happen again

    @classmethod
    def failed(cls, failure: str, seconds: float = 0, *, lasting: bool = True) -> "Outcome":
        return cls(math.inf, math.inf, seconds, failure=failure, lasting=lasting)

    @property
    def rank(self) -> tuple[float, float]:
        return self.error, self.loss


@dataclass(frozen=True)
class Trainer:
    """What all trials of a run share. It travels to Ray's workers as it is.

    A subclass can start from other weights or learn other targets: see the last four methods.
    """

    problem: Problem
    recipe: Recipe
    device: torch.device
    deployed_dtype: str

    def train(self, trial: Trial, deadline: Deadline) -> Outcome | None:
        """None if the deadline came first."""
        started = now()
        try:
            with _repeatably(self.device):
                weights = self._fit(trial, deadline)
                if weights is None:
                    return None
            return replace(self.score(trial.shape, weights), seconds=now() - started)
        except FloatingPointError:
            return Outcome.failed(DIVERGED, now() - started)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return Outcome.failed("ran out of memory in training", now() - started, lasting=False)

    def deployed(self, shape: Shape, weights: Weights) -> nn.Sequential:
        dtype = resolve_dtype(self.deployed_dtype)
        return plain_network(shape, weights, dtype, self.device, self.problem.activations)

    def score(self, shape: Shape, weights: Weights) -> Outcome:
        problem, rows = self.problem, self.problem.split.validation
        with _repeatably(self.device):
            outputs = problem.outputs(self.deployed(shape, weights), rows, problem.scaling)
            error, loss = problem.grade(rows, outputs)
        if not math.isfinite(error):
            return Outcome.failed(f"overflows in {self.deployed_dtype}")
        noise = Sample(problem, rows, problem.losses(rows, outputs)).noise()
        return Outcome(error, loss, 0, weights, noise=noise)

    def _fit(self, trial: Trial, deadline: Deadline) -> Weights | None:
        model = self.network(trial).to(self.device)
        optimizer = FlatAdam(model, trial.learning_rate, mup=self.recipe.mup)
        loss = self.loss()
        part = max(_MOST_ACTIVATIONS[self.device.type] // sum(trial.shape.sizes), Recipe.batch_size)
        checkpoints = {math.ceil(share * trial.steps) for share in _CHECKPOINTS}
        best, weights = (math.inf, math.inf), None
        for step, (x, y) in enumerate(self._batches(trial), start=1):
            if deadline.passed:
                return None
            if len(x) <= part:
                optimizer.step([loss(model(x), y)], schedule(step, trial.steps))
            else:
                parts = zip(x.split(part), y.split(part), strict=True)
                losses = (loss(model(some), own) * (len(some) / len(x)) for some, own in parts)
                optimizer.step(losses, schedule(step, trial.steps))
            if step in checkpoints:  # the only place that waits for a GPU
                rank = self.problem.validate(model, self.problem.scaling)
                if not math.isfinite(rank[0]):
                    raise FloatingPointError
                if rank < best:
                    best = rank
                    weights = {k: v.to("cpu", copy=True) for k, v in model.state_dict().items()}
        return weights

    def _batches(self, trial: Trial) -> Iterator[tuple[Tensor, Tensor]]:
        """The same rows for every shape, made many batches at a time rather than copied whole."""
        data, size = self.problem.data, self.recipe.batch_size
        generator = np.random.default_rng(trial.seed)
        for block in blocks(trial.steps, size * (data.inputs + data.outputs)):
            steps = len(range(trial.steps)[block])
            # Copied by torch, so that alignment, which can change a sum's order, is always equal.
            drawn = self.draw(generator, (steps, size))
            yield from zip(*(torch.tensor(one, device=self.device) for one in drawn), strict=True)

    def usual_rate(self, shape: Shape) -> float:
        return usual_learning_rate(shape)

    def network(self, trial: Trial) -> nn.Sequential:
        """In float32, for scaled inputs."""
        return build_network(trial.shape, trial.seed, mup=self.recipe.mup)

    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        return self.problem.training_loss()

    def draw(self, generator: np.random.Generator, size: tuple[int, int]) -> Sequence[np.ndarray]:
        """Scaled inputs and targets of random rows, as [steps, rows in a batch, ...]."""
        data, scaling, train = self.problem.data, self.problem.scaling, self.problem.split.train
        rows = train[generator.integers(len(train), size=size)]
        y = data.y[rows] if data.classes else scaling.targets(data.y[rows]).astype(np.float32)
        return scaling.inputs(data.x[rows]).astype(np.float32), y


def build_network(shape: Shape, seed: int, *, mup: bool = False, hidden: str = "relu") -> FusedMLP:
    activation = activation_module(hidden)
    init = {nn.ReLU: "looks_linear", Sine: "siren"}.get(type(activation), "he")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = FusedMLP(shape, activation=activation, init=init, device="cpu", dtype=torch.float32)
    if mup:
        nn.init.zeros_(model.get_parameter(f"{len(model) - 1}.weight"))
    return model


@contextmanager
def _repeatably(device: torch.device) -> Iterator[None]:
    """The same numbers in any process, whatever modes and thread count its caller has set."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a sum split among threads is rounded differently
    try:
        with (
            repeatable(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
