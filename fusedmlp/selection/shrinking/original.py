"""The trained model that is to shrink, read from a checkpoint or a module into a copy."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fusedmlp.counting.checkpoints import read_checkpoint
from fusedmlp.counting.modules import count
from fusedmlp.data.dataset import Label
from fusedmlp.deployment.activations import IDENTITY, Activations, activation_module
from fusedmlp.deployment.scaling import Scaling, Weights, fold
from fusedmlp.errors import InputError
from fusedmlp.kernels.activations import ACTIVATIONS
from fusedmlp.shapes.shape import Shape
from fusedmlp.shapes.tally import Count, chained_layers, dense_chain

_PLAIN = "shrink takes a chain of Linear layers with one activation between them"
# Tried where a `forward` calls a function, so that no module says which it is.
USUAL_ACTIVATIONS = (
    *("relu", "tanh", "sigmoid", "silu", "gelu", "gelu:tanh", "elu", "leaky_relu"),
    *("leaky_relu:0.1", "leaky_relu:0.2", "softplus", "mish", "sine", "sine:30"),
)
_PROBE_ROWS = 64


@dataclass(frozen=True)
class Original:
    """`weights` are float64, as for `activations.network(shape)`, with zeros for absent biases."""

    source: str
    shape: Shape
    weights: Weights
    activations: Activations
    notes: tuple[str, ...] = ()
    guessed: bool = False  # only the user's word stands behind the activations
    # What a saved result knows of its outputs.
    classes: tuple[tuple[Label, ...], ...] = ()
    target_names: tuple[str, ...] = ()

    def network(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> nn.Sequential:
        model = self.activations.network(self.shape, "meta")
        own = {name: tensor.to(device, dtype, copy=True) for name, tensor in self.weights.items()}
        model.load_state_dict(own, assign=True)
        return model.eval().requires_grad_(False)

    def inside(self, scaling: Scaling) -> "Original":
        """The network that computes the same with `scaling` around it."""
        undone = Scaling(
            -scaling.input_offset * scaling.input_scale,
            1 / scaling.input_scale,
            1 / scaling.output_scale,
            -scaling.output_offset / scaling.output_scale,
        )
        return replace(self, weights=fold(self.weights, undone))

    def digest(self) -> str:
        digest = hashlib.sha256(ascii((self.shape, self.activations)).encode())
        for tensor in self.weights.values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()


def from_checkpoint(path: str | os.PathLike[str], activations: Activations) -> Original:
    source = os.fspath(path)
    checkpoint, entries = read_checkpoint(path)
    shape, names = _chain(source, checkpoint.count)
    leaves = [[f"{name}.{leaf}".removeprefix(".") for leaf in ("weight", "bias")] for name in names]
    found = {entry.name: entry for entry in entries}
    known = set(itertools.chain(*leaves))
    # A buffer may be a scale or a mask that the model's code applies, which no file shows.
    if extra := [name for name, entry in found.items() if name not in known and not entry.loose]:
        raise InputError(
            f"{source} also holds {extra[0]}, and {_PLAIN}; fold it into them, or give the "
            "module to fusedmlp.shrink"
        )
    values = {name: entry.load() for name, entry in found.items() if name in known and entry.load}
    pairs = [(values[weight], values.get(bias)) for weight, bias in leaves]
    notes = _order_notes(names, shape)
    return Original(source, shape, _weights(source, pairs), activations, notes, guessed=True)


def _order_notes(names: Sequence[str], shape: Shape) -> tuple[str, ...]:
    """Square layers of one size chain in any order, and only their numbers can vouch for one."""
    stems: dict[int, set[str]] = {}
    for name, layer in zip(names, shape.layers, strict=True):
        if layer.inputs == layer.outputs:
            stems.setdefault(layer.inputs, set()).add(re.sub(r"\d+", "", name))
    if all(len(alike) == 1 for alike in stems.values()):
        return ()
    return (
        f"A checkpoint does not record the order of its layers: took {', '.join(names)}. "
        "If that is wrong, give the module to fusedmlp.shrink.",
    )


def linears_of(model: nn.Module) -> tuple[Shape, list[nn.Linear]]:
    source, tally = type(model).__name__, count(model)
    others = [part for part in tally.layers if len(part.weight) != 2]
    if others:
        name = others[0].name
        what = f"a {type(model.get_submodule(name)).__name__}" if name else "parameters of its own"
        raise InputError(f"the {source} holds {what}, and {_PLAIN}")
    shape, names = _chain(f"the {source}", tally)
    linears = [model.get_submodule(name) for name in names]
    return shape, [linear for linear in linears if isinstance(linear, nn.Linear)]


def from_module(
    model: nn.Module, x: np.ndarray, hidden: str | None, output: str | None
) -> Original:
    """Any `forward` will do if, on the rows `x`, it computes what a plain chain does."""
    source, (shape, linears) = f"the {type(model).__name__}", linears_of(model)
    parameter = next(model.parameters())
    if parameter.is_meta or len(linears) != len(shape.layers):
        raise InputError(f"{source} has no nn.Linear weights to read; give its checkpoint")
    probe = torch.tensor(x[:: max(len(x) // _PROBE_ROWS, 1)]).to(parameter)
    with _evaluating(model):
        expected = model(probe.clone())
        # After the call, since pruning and weight_norm compute the weight on the way.
        weights = _weights(source, [(linear.weight, linear.bias) for linear in linears])
    if not isinstance(expected, Tensor) or expected.numel() != len(probe) * shape.sizes[-1]:
        raise InputError(f"{source} does not return one tensor of its last layer's outputs")
    expected = expected.reshape(len(probe), -1).double().cpu()

    names = [*filter(None, map(_name_of, model.modules())), *USUAL_ACTIVATIONS]
    readings = []
    for inner in dict.fromkeys([hidden] if hidden else names):
        original = Original(source, shape, weights, Activations(inner))
        sums = original.network(torch.float64)(probe.double().cpu())
        for outer in dict.fromkeys([output] if output else [IDENTITY, *names]):
            read = replace(original, activations=Activations(inner, outer))
            readings.append((activation_module(outer)(sums), read))
        if output is None and shape.sizes[-1] > 1:
            note = "The original ends in a softmax. The smaller model returns the scores before it."
            read = replace(original, notes=(note,))
            readings += [(sums.softmax(dim=1), read), (sums.log_softmax(dim=1), read)]
    misses = [float((got - expected).norm().nan_to_num(np.inf)) for got, _ in readings]
    # TF32 rounds like float16. The margin is for rounding alone: the nearest reading is taken.
    rounding = max(torch.finfo(parameter.dtype).eps, 2**-10 if parameter.is_cuda else 2**-16)
    if not min(misses) <= 8 * rounding * float(expected.norm()):
        raise InputError(
            f"{source} computes more than its Linear layers and a known activation, such as a "
            f"skip or an encoding; {_PLAIN}, so give it that part, or name the `activation`"
        )
    return readings[int(np.argmin(misses))][1]


def _chain(source: str, tally: Count) -> tuple[Shape, list[str]]:
    shape = dense_chain(tally)
    if shape is None:
        raise InputError(f"the layers of {source} do not feed one another, and {_PLAIN}")
    if not shape.depth:
        raise InputError(f"{source} is a single layer, {shape}, with no hidden width to cut")
    return shape, [layer.name for layer in chained_layers(tally)]


def _weights(source: str, pairs: Sequence[tuple[Tensor, Tensor | None]]) -> Weights:
    weights = {}
    for place, (weight, bias) in enumerate(pairs):
        bias = torch.zeros(len(weight)) if bias is None else bias
        if weight.is_meta or not weight.is_floating_point() or weight.element_size() < 2:
            raise InputError(f"{source} holds no float weights; give the model as it was trained")
        if bias.shape != weight.shape[:1]:
            raise InputError(f"the biases of {source} do not fit weights stored as nn.Linear's are")
        for name, tensor in (("weight", weight), ("bias", bias)):
            copy = tensor.detach().to_dense().to("cpu", torch.float64, copy=True)
            if not copy.isfinite().all():
                raise InputError(f"layer {place + 1} of {source} holds NaN or infinity")
            weights[f"{2 * place}.{name}"] = copy
    return weights


def _name_of(module: nn.Module) -> str | None:
    """Of an activation, with its constant. A user's class may bear the name of a known one."""
    for name, row in ACTIVATIONS.items():
        if name != IDENTITY and type(module).__name__ == row.module.__name__:
            value = getattr(module, row.constants[0], None) if row.constants else None
            return f"{name}:{value}" if isinstance(value, int | float) else name
    return None


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
