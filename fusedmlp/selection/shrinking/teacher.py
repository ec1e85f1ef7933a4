"""Calling the model that is to shrink, as it is, and watching which functions it runs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedmlp.data.dataset import blocks
from fusedmlp.dispatch.backend import backend
from fusedmlp.errors import InputError
from fusedmlp.wording import plural

SOFTMAX = ("softmax", "log_softmax")
_BOUNDS = ("sigmoid", "tanh")
_PROBE_ROWS = 64


class Unfit(InputError):
    """The model does not run on these columns."""


@dataclass(frozen=True)
class Step:
    """One call of a function of PyTorch. Its tensors are copies: a later step may be in place."""

    name: str
    given: Tensor
    result: Tensor
    function: Callable[..., Tensor]
    others: tuple[Any, ...]
    keywords: dict[str, Any]

    def argument(self, place: int, name: str) -> Any:
        return self.others[place] if place < len(self.others) else self.keywords.get(name)


class _Watch(TorchFunctionMode):
    def __init__(self, names: Collection[str], inputs: int) -> None:
        super().__init__()
        self.names, self.inputs = names, inputs
        self.steps: list[Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in self.names or not args:
            return func(*args, **kwargs)
        step = Step(name, args[0].clone(), args[0], func, args[1:], kwargs)
        on_the_inputs = name == "linear" and not self.steps and args[0].shape[-1] == self.inputs
        if on_the_inputs and (wanted := step.argument(0, "weight").shape[-1]) != self.inputs:
            raise Unfit(f"takes {plural(wanted, 'input')}")
        result = func(*args, **kwargs)
        self.steps.append(replace(step, result=result.clone()))
        return result


@dataclass(frozen=True)
class Teacher:
    """A module that maps rows to rows. Where it has `scores`, a last softmax is left off."""

    source: str
    module: nn.Module
    scores: bool = False

    @property
    def like(self) -> Tensor:
        """A tensor of the dtype and on the device that it takes."""
        held = (*self.module.parameters(), *self.module.buffers())
        return next((one for one in held if one.is_floating_point()), torch.empty(0))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        widest = max(max(one.shape, default=1) for one in (self.like, *self.module.parameters()))
        parts = []
        for block in blocks(len(x), widest):
            outputs, steps = self.run(x[block], SOFTMAX if self.scores else ())
            outputs = steps[-1].given.reshape(outputs.shape) if self.scores else outputs
            parts.append(outputs.cpu().double().numpy())
        return np.concatenate(parts)

    def run(self, x: np.ndarray, watched: Collection[str] = ()) -> tuple[Tensor, list[Step]]:
        """Its outputs as [rows, outputs], and its calls of the functions with these names."""
        rows, watch = torch.tensor(x).to(self.like), _Watch(watched, x.shape[1])
        try:
            with self.evaluating(), backend("torch"), watch if watched else nullcontext():
                outputs = self.module(rows)
        except Unfit as error:
            raise Unfit(f"{self.source} {error}") from None
        except Exception as error:  # the user's code can raise anything
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Unfit(f"{self.source} fails on these rows ({cause:.200})") from error
        if not isinstance(outputs, Tensor) or (len(x) > 1 and outputs.shape[:1] != (len(x),)):
            raise InputError(
                f"{self.source} does not return one tensor with a row for each row of inputs; "
                "wrap it in a module whose forward returns the part that you need"
            )
        return outputs.reshape(len(x), -1), watch.steps

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        try:
            with torch.no_grad(), torch.autocast(self.like.device.type, enabled=False):
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def rounding(self) -> float:
        """What rounding alone may change, as a share of an output's spread."""
        # TF32 rounds like float16.
        return 8 * max(torch.finfo(self.like.dtype).eps, 2**-10 if self.like.is_cuda else 2**-16)


def spaced(x: np.ndarray, count: int = _PROBE_ROWS) -> np.ndarray:
    return x[:: max(len(x) // count, 1)]


def examine(source: str, module: nn.Module, x: np.ndarray) -> tuple[Teacher, str | None]:
    """The teacher, and the sigmoid or tanh in which it ends, if it does."""
    teacher, probe = Teacher(source, module), spaced(x)
    if teacher.like.is_meta:
        raise InputError(f"{source} is on the meta device; load its weights first")
    outputs, steps = teacher.run(probe, ("linear", *SOFTMAX, *_BOUNDS))
    if not outputs.is_floating_point():
        raise InputError(
            f"{source} returns whole numbers, such as classes; wrap it in a module whose forward "
            "returns the scores from which it picks them"
        )
    # The same size of batch, so that the sums round alike, but other neighbours.
    half = len(probe) // 2
    again = teacher.run(np.concatenate([probe[:half], probe[:1].repeat(len(probe) - half, 0)]))[0]
    first = outputs.double()
    slack = teacher.rounding() * first.std(0) + 8 * torch.finfo(outputs.dtype).eps * first.abs()
    if ((again - first).abs() > slack)[:half].any():
        raise InputError(
            f"in eval mode, the output of {source} for a row is random or depends on other rows; "
            "wrap it in a module whose forward returns a fixed answer, such as a policy's mean"
        )
    if not steps or not same((last := steps[-1]).result, outputs):
        return teacher, None
    # Over all outputs, and not over each of several groups.
    scores = last.name in SOFTMAX and last.given.shape[-1] == outputs.shape[1] > 1
    return replace(teacher, scores=scores), last.name if last.name in _BOUNDS else None


def same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.flatten(), second.flatten().to(first))
