"""What a kernel computes: a chain of Linear layers, each followed by an activation."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

WIDEST_HIDDEN = 256  # held on chip
WIDEST_END = 1024  # inputs and outputs, which are read and written in chunks
_STREAMED_END_BYTES = 256  # of a row of the input or output, where the hidden layer is streamed
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class Activation:
    """A name from activations.py, and the constants that PyTorch's module of that name takes."""

    name: str = "identity"
    a: float = 0.0  # LeakyReLU's negative_slope, ELU's alpha, Softplus's beta
    b: float = 0.0  # Softplus's threshold


IDENTITY = Activation()
RELU = Activation("relu")


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    activation: Activation = IDENTITY
    bias: bool = True
    weight_gradient: bool = False
    bias_gradient: bool = False

    @property
    def learns(self) -> bool:
        return self.weight_gradient or self.bias_gradient

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of its parameters: the weight, then the bias if it has one."""
        return ((self.outputs, self.inputs), (self.outputs,))[: 1 + self.bias]


@dataclass(frozen=True)
class Chain:
    """Its parameters travel as one flat list: each layer's weight, then its bias if it has one."""

    layers: tuple[Layer, ...]
    dtype: torch.dtype  # of the products' operands and of the output
    input_dtype: torch.dtype  # these two differ from `dtype` only under autocast
    parameter_dtype: torch.dtype
    tf32: bool = False
    input_gradient: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each backward pass looks a chain up. Only numbers go in, so it survives pickling."""
        return hash((self.sizes, self.wanted, self.input_gradient, self.dtype.itemsize))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return (self.layers[0].inputs, *(layer.outputs for layer in self.layers))

    @cached_property
    def training(self) -> bool:
        return self.input_gradient or any(layer.learns for layer in self.layers)

    @property
    def streamed(self) -> bool:
        """One hidden layer, too wide for the chip, that is computed in chunks and never stored."""
        return (
            len(self.layers) == 2
            and self.layers[0].outputs > WIDEST_HIDDEN
            and max(self.sizes[0], self.sizes[2]) * self.dtype.itemsize <= _STREAMED_END_BYTES
            and self.layers[0].outputs <= 2**22  # offsets within parameters are 32-bit
        )

    @cached_property
    def wanted(self) -> tuple[bool, ...]:
        """For each parameter, whether its gradient is asked for."""
        return tuple(
            asked
            for layer in self.layers
            for asked in (layer.weight_gradient, layer.bias_gradient)[: 1 + layer.bias]
        )

    def place(self, layer: int) -> int:
        """Where a layer's weight stands in the list of parameters."""
        return layer + sum(earlier.bias for earlier in self.layers[:layer])

    def part(self, start: int, stop: int) -> "Chain":
        """Layers `start` to `stop`, as a chain that takes the output of those before."""
        return replace(
            self,
            layers=self.layers[start:stop],
            input_dtype=self.dtype if start else self.input_dtype,
            input_gradient=self.input_gradient or any(x.learns for x in self.layers[:start]),
        )


def uniform_chain(
    sizes: tuple[int, ...],
    dtype: torch.dtype,
    *,
    activation: Activation = RELU,
    output_activation: Activation = IDENTITY,
    training: bool = False,
    tf32: bool = False,
) -> Chain:
    """The chain of an ordinary MLP. In training, every gradient is asked for."""
    activations = [activation] * (len(sizes) - 2) + [output_activation]
    layers = tuple(
        Layer(inputs, outputs, after, True, training, training)
        for inputs, outputs, after in zip(sizes, sizes[1:], activations, strict=False)
    )
    return Chain(layers, dtype, dtype, dtype, tf32, training)
