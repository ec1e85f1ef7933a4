"""The one description of a chain, and apart from it the facts of one call of that chain."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch

from fusedmlp.kernels.activations import ACTIVATIONS, Definition

WIDEST_HIDDEN = 256  # held on chip
WIDEST_END = 1024  # inputs and outputs, which are read and written in chunks
_STREAMED_END_BYTES = 256  # of a row of the input or output, where the hidden layer is streamed
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Activation:
    """A name in the table of activations.py, and the constants that its row lists."""

    name: str = "identity"
    a: float = 0.0
    b: float = 0.0

    @property
    def definition(self) -> Definition:
        return ACTIVATIONS[self.name]

    @property
    def cheap(self) -> bool:
        return self.definition.cheap


IDENTITY = Activation()
RELU = Activation("relu")


@dataclass(frozen=True)
class Norm:
    """nn.LayerNorm or nn.RMSNorm over a layer's outputs."""

    name: str  # "layer" or "rms"
    eps: float
    scale: bool = True  # the module's weight
    shift: bool = False  # the module's bias


@dataclass(frozen=True)
class Layer:
    """A Linear, and what follows it up to the next one.

    `steps` holds "activation" and, once at most and in any order: "norm"; "skip", which sets the
    value aside; and "add", which adds what an earlier layer set aside. One skip is live at a time.
    So a pre-norm block ends in ("add", "skip", "norm", "activation").
    """

    inputs: int
    outputs: int
    bias: bool = True
    activation: Activation = IDENTITY
    norm: Norm | None = None
    steps: tuple[str, ...] = ("activation",)

    @property
    def plain(self) -> bool:
        return len(self.steps) == 1

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its parameters, by role. No other place says which there are, or in what order."""
        shapes: dict[str, tuple[int, ...]] = {"weight": (self.outputs, self.inputs)}
        if self.bias:
            shapes["bias"] = (self.outputs,)
        if self.norm and self.norm.scale:
            shapes["scale"] = (self.outputs,)
        if self.norm and self.norm.shift:
            shapes["shift"] = (self.outputs,)
        return shapes


class Slot(NamedTuple):
    """One entry in the flat list in which a chain's parameters travel."""

    layer: int
    role: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Chain:
    """The mathematics alone: no dtype, no device and no gradients."""

    layers: tuple[Layer, ...]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return (self.layers[0].inputs, *(layer.outputs for layer in self.layers))

    @cached_property
    def parameters(self) -> tuple[Slot, ...]:
        return tuple(
            Slot(index, role, shape)
            for index, layer in enumerate(self.layers)
            for role, shape in layer.shapes.items()
        )

    @cached_property
    def skips(self) -> tuple[tuple[int, int], ...]:
        """(the layer that sets a value aside, the layer that adds it). No cut may part the two."""
        sources = [index for index, layer in enumerate(self.layers) if "skip" in layer.steps]
        sums = [index for index, layer in enumerate(self.layers) if "add" in layer.steps]
        return tuple(zip(sources, sums, strict=True))

    def by_layer(self, values: Iterable[Value]) -> list[dict[str, Value]]:
        """One value for each slot, as each layer's values by role."""
        grouped: list[dict[str, Value]] = [{} for _ in self.layers]
        for slot, value in zip(self.parameters, values, strict=True):
            grouped[slot.layer][slot.role] = value
        return grouped

    def span(self, start: int, stop: int) -> slice:
        """The slots of layers `start` to `stop`."""
        counts = [len(layer.shapes) for layer in self.layers[:stop]]
        return slice(sum(counts[:start]), sum(counts))


@dataclass(frozen=True)
class Call:
    """A chain with everything else that a kernel is compiled for."""

    chain: Chain
    dtype: torch.dtype  # of the products' operands and of the output
    input_dtype: torch.dtype  # these two differ from `dtype` only under autocast
    parameter_dtype: torch.dtype
    tf32: bool
    input_gradient: bool
    wanted: tuple[bool, ...]  # for each slot, whether its gradient is asked for
    fp32_output: bool = False  # as CUDA's autocast makes it after a norm
    order: int = 0  # of the derivatives with respect to the input that a loss depends on
    segment_layers: int = 2  # the most in a segment of backward. Only layout.segmented sets it

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each backward pass looks a call up. Only numbers go in, so it survives pickling."""
        return hash((self.chain.sizes, self.wanted, self.input_gradient, self.dtype.itemsize))

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.float32 if self.fp32_output else self.dtype

    @cached_property
    def skip_dtype(self) -> torch.dtype:
        """Autocast runs norms in fp32, and so a skip that carries a norm's result."""
        normalised = any(
            step in ("skip", "add")
            for layer in self.chain.layers
            if layer.norm
            for step in layer.steps[layer.steps.index("norm") :]
        )
        return torch.float32 if normalised and self.parameter_dtype != self.dtype else self.dtype

    @cached_property
    def training(self) -> bool:
        return self.input_gradient or any(self.wanted)

    @cached_property
    def learned(self) -> tuple[tuple[str, ...], ...]:
        """For each layer, the roles whose gradients are asked for."""
        grouped = self.chain.by_layer(self.wanted)
        return tuple(tuple(role for role, asked in own.items() if asked) for own in grouped)

    @property
    def streamed(self) -> bool:
        """One hidden layer, too wide for the chip, that is computed in chunks and never stored."""
        sizes = self.chain.sizes
        return (
            len(sizes) == 3
            and WIDEST_HIDDEN < sizes[1] <= 2**22  # offsets within parameters are 32-bit
            and max(sizes[0], sizes[2]) * self.dtype.itemsize <= _STREAMED_END_BYTES
            and all(layer.plain for layer in self.chain.layers)
        )

    @cached_property
    def generic(self) -> "Call":
        """Without the activations' constants. Calls that agree in this share their kernels."""
        layers = tuple(
            replace(layer, activation=Activation(layer.activation.name))
            for layer in self.chain.layers
        )
        return replace(self, chain=Chain(layers))

    def part(self, start: int, stop: int) -> "Call":
        """Layers `start` to `stop`, as a call that takes the output of those before."""
        slots = self.chain.span(start, stop)
        return replace(
            self,
            chain=Chain(self.chain.layers[start:stop]),
            input_dtype=self.dtype if start else self.input_dtype,
            input_gradient=self.input_gradient or any(self.wanted[: slots.start]),
            wanted=self.wanted[slots],
            fp32_output=self.fp32_output and stop == len(self.chain.layers),
        )


def uniform_call(
    sizes: tuple[int, ...],
    dtype: torch.dtype,
    *,
    activation: Activation = RELU,
    output_activation: Activation = IDENTITY,
    bias: bool = True,
    training: bool = False,
    tf32: bool = False,
) -> Call:
    """A call of an ordinary MLP. In training, every gradient is asked for."""
    activations = [activation] * (len(sizes) - 2) + [output_activation]
    layers = zip(sizes, sizes[1:], activations, strict=False)
    chain = Chain(tuple(Layer(inputs, outputs, bias, after) for inputs, outputs, after in layers))
    return Call(chain, dtype, dtype, dtype, tf32, training, (training,) * len(chain.parameters))
