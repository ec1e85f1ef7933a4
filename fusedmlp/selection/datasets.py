"""Where a run's data comes from: a table, a built-in target, or the user's own function."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedmlp.data.columns import LARGEST_VALUE, NUMBER, Column
from fusedmlp.data.dataset import Dataset
from fusedmlp.data.encoding import learn_encoder
from fusedmlp.data.loading import load_data
from fusedmlp.data.options import TableOptions
from fusedmlp.data.reading.objects import as_array
from fusedmlp.data.splitting import Split
from fusedmlp.data.table import check_size, name_key
from fusedmlp.errors import InputError
from fusedmlp.shapes.shape import whole_number

_TRAINING_ROWS = 16_384
_VALIDATION_ROWS = 2_048
_TEST_ROWS = 10_000
_MOST_GRID_INPUTS = 4  # past that, a grid of this size has under ten points a side


@dataclass(frozen=True)
class BuiltIn:
    formula: str
    inputs: int
    compute: Callable[..., np.ndarray]  # one argument per input


def _laplace(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    rate = np.pi / np.sqrt(2)
    return np.sin(np.pi * a / 2) * np.sin(np.pi * b / 2) * np.cosh(rate * c) / np.cosh(rate)


BUILT_IN = {
    "exp": BuiltIn("exp(x₁+x₂)", 2, lambda a, b: np.exp(a + b)),
    "sin-exp": BuiltIn("sin(x₁)·exp(x₂)", 2, lambda a, b: np.sin(a) * np.exp(b)),
    "poisson-2d": BuiltIn(
        "sin(πx₁)·sin(πx₂)", 2, lambda a, b: np.sin(np.pi * a) * np.sin(np.pi * b)
    ),
    "laplace-3d": BuiltIn("sin(πx₁/2)·sin(πx₂/2)·cosh(πx₃/√2)/cosh(π/√2)", 3, _laplace),
    "oscillating": BuiltIn("sin(8x₁)·cos(8x₂)", 2, lambda a, b: np.sin(8 * a) * np.cos(8 * b)),
    "rough": BuiltIn(
        "|x₁−0.3| + |x₂+0.2| + ½·[x₁+x₂ > 0.25]",
        2,
        lambda a, b: np.abs(a - 0.3) + np.abs(b + 0.2) + 0.5 * (a + b > 0.25),
    ),
}


def open_dataset(
    data: Any,
    function: Any,
    table: TableOptions,
    ends: tuple[int, int] = (0, 0),
    domain: Any = None,
    seed: int = 0,
) -> Dataset:
    """`ends` are the numbers of inputs and outputs, where the user gave them."""
    if data is not None and function is not None:
        raise InputError("give data or --function, not both")
    if callable(data):
        data, function = None, data
    if data is None:
        refuse_table_options(table)
        dataset = sample_function(
            "exp" if function is None else function, ends[0] or None, domain, seed
        )
    elif domain is not None:
        raise InputError("domain applies to a function, not to data")
    else:
        dataset = load_data(data, seed=seed, **vars(table))
    for name, given in zip(("inputs", "outputs"), ends, strict=True):
        if given not in (0, found := getattr(dataset, name)):
            raise InputError(f"--{name} is {given}, but {dataset.source} has {found}; leave it out")
    return dataset


def refuse_table_options(table: TableOptions) -> None:
    for name in table.given():
        if name != "task" or table.task != "regression":
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} applies to a data file, and none was given")


def sample_function(
    function: Any, inputs: int | None = None, domain: Any = None, seed: int = 0
) -> Dataset:
    """Uniform random points to train and validate on, and a regular grid to test on."""
    if isinstance(function, str):
        source, inputs, compute = _built_in(function, inputs)
    elif not callable(function):
        raise InputError(f"function must be a name or a callable, not {type(function).__name__}")
    elif inputs is None:
        raise InputError("say how many inputs the function takes, as in inputs=2")
    else:
        inputs, compute = whole_number(inputs, "inputs"), function
        source = getattr(function, "__name__", type(function).__name__)
    drawn = _TRAINING_ROWS + _VALIDATION_ROWS
    check_size(source, drawn + _TEST_ROWS, inputs)
    low, high = _bounds(domain, inputs)
    generator = np.random.default_rng(seed)
    unit = np.concatenate([generator.random((drawn, inputs)), _test_points(inputs, generator)])
    x = low + unit * (high - low)
    y = _values(compute, x, source)
    train, validation, test = np.split(np.arange(len(x)), [_TRAINING_ROWS, drawn])
    split = Split(train, validation, test)
    columns = [Column(f"x{place + 1}", NUMBER, x[:, place]) for place in range(inputs)]
    targets = ("y",) if y.shape[1] == 1 else tuple(f"y{place + 1}" for place in range(y.shape[1]))
    return Dataset(source, x, y, learn_encoder(columns, split.train)[0], targets, split)


def _built_in(name: str, inputs: int | None) -> tuple[str, int, Callable[[Any], Any]]:
    names = {name_key(known).replace("-", ""): known for known in BUILT_IN}
    if (known := names.get(name_key(name).replace("-", ""))) is None:
        raise InputError(f"unknown function {name!r}: use one of {', '.join(BUILT_IN)}")
    if inputs not in (None, (target := BUILT_IN[known]).inputs):
        raise InputError(f"the function {known} has {target.inputs} inputs, not {inputs}")
    return f"{known}: {target.formula}", target.inputs, lambda x: target.compute(*x.T)


def _bounds(domain: Any, inputs: int) -> np.ndarray:
    with suppress(ValueError, TypeError):
        pairs = np.asarray((-1, 1) if domain is None else domain, dtype=np.float64)
        bounds = np.broadcast_to(pairs, (inputs, 2)).T
        if np.isfinite(bounds).all() and (bounds[0] < bounds[1]).all():
            return bounds
    raise InputError(f"domain must be (low, high), or one such pair for each of {inputs} inputs")


def _test_points(inputs: int, generator: np.random.Generator) -> np.ndarray:
    if inputs > _MOST_GRID_INPUTS:
        return generator.random((_TEST_ROWS, inputs))
    side = np.linspace(0, 1, round(_TEST_ROWS ** (1 / inputs)))
    return np.stack(np.meshgrid(*[side] * inputs, indexing="ij"), axis=-1).reshape(-1, inputs)


def _values(compute: Callable[[Any], Any], x: np.ndarray, source: str) -> np.ndarray:
    y = as_array(_call(compute, x), f"the result of {source}")
    if y.ndim not in (1, 2) or len(y) != len(x) or y.size == 0 or y.dtype.kind not in "biuf":
        raise InputError(
            f"{source} was given points of shape {x.shape} and must return real numbers of shape "
            f"({len(x)},) or ({len(x)}, outputs), not {y.dtype} of shape {y.shape}"
        )
    y = y.reshape(len(x), -1).astype(np.float64)
    finite = (np.abs(y) < LARGEST_VALUE).all(axis=1)
    if not finite.all():
        point = np.round(x[finite.argmin()], 4).tolist()
        problem = "too large" if np.isfinite(y[finite.argmin()]).all() else "not finite"
        raise InputError(f"{source} is {problem} at {point}; give a narrower domain")
    return y


def _call(compute: Callable[[Any], Any], x: np.ndarray) -> Any:
    """A function written for torch refuses a NumPy array, and then gets a tensor."""
    try:
        return compute(x.copy())
    except (TypeError, AttributeError):
        import torch

        weight = next(compute.parameters(), None) if isinstance(compute, torch.nn.Module) else None
        points = torch.tensor(x)
        with torch.no_grad():
            return compute(points.to(torch.get_default_dtype() if weight is None else weight))
