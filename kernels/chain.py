"""The one description of a chain, and apart from it the facts of one call of that chain."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import torch

from fusedmlp.kernels.activations import ACTIVATIONS, Definition

WIDEST_HIDDEN = 256  # held on chip
WIDEST_END = 1024  # inputs and outputs, which are read and written in chunks
_STREAMED_END_BYTES = 256  # of a row of the input or output, where the hidden layer is streamed
ROWS = -1  # in a slot's shape: as many as the call has
DTYPES = (torch.float16, torch.bfloat16, torch.float32)

Value = TypeVar("Value")


class Step:
    """One thing that happens to a Linear's result. Each kind is a record that says what it needs.

    The defaults are the cautious ones. A new kind also needs a branch in execution/reference.py
    and in jit/epilogue.py, which reject those that they do not know.
    """

    kind: ClassVar[str]  # for the kernels, which cannot ask for a class
    whole_rows: ClassVar[bool] = True  # it cannot take a layer's outputs a chunk at a time
    in_fp32: ClassVar[bool] = True  # the layer's steps then run in fp32, with no rounding between
    heavy: ClassVar[bool] = True  # it takes the registers of another tile
    reads_input: ClassVar[bool] = True  # backward needs the value before it
    has_jets: ClassVar[bool] = False  # the kernels for higher derivatives know it

    def shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        """Of its parameters, by role."""
        return {}

    @property
    def generic(self) -> "Step":
        """Without the constants that a kernel reads when it runs."""
        return self


@dataclass(frozen=True)
class Activation(Step):
    """A name in the table of activations.py, and the constants that its row lists."""

    name: str = "identity"
    a: float = 0.0
    b: float = 0.0

    kind = "activation"
    whole_rows = in_fp32 = heavy = False
    has_jets = True

    @property
    def generic(self) -> "Activation":
        return Activation(self.name)

    @property
    def definition(self) -> Definition:
        return ACTIVATIONS[self.name]

    @property
    def cheap(self) -> bool:
        return self.definition.cheap


@dataclass(frozen=True)
class Norm(Step):
    """nn.LayerNorm or nn.RMSNorm over a layer's outputs."""

    name: str  # "layer" or "rms"
    eps: float
    scale: bool = True  # the module's weight
    shift: bool = False  # the module's bias

    kind = "norm"

    def shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        present = {"scale": self.scale, "shift": self.shift}
        return {role: (width,) for role in present if present[role]}


@dataclass(frozen=True)
class Skip(Step):
    """Sets the value aside. One skip is live at a time."""

    kind = "skip"
    reads_input = False


@dataclass(frozen=True)
class Add(Step):
    """Adds what an earlier layer set aside."""

    kind = "add"
    reads_input = False


@dataclass(frozen=True)
class Affine(Step):
    """A factor and a shift for each column. With `eps`, it is BatchNorm in eval mode."""

    scale: bool = True
    shift: bool = True
    eps: float | None = None

    kind = "affine"

    def shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        present = {"scale": self.scale, "shift": self.shift}
        present |= {"mean": self.eps is not None, "variance": self.eps is not None}
        return {role: (width,) for role in present if present[role]}


@dataclass(frozen=True)
class Operand(Step):
    """Takes a tensor from outside the chain, which travels among the parameters.

    That has the dtype of the products, and any shape that broadcasts to the layer's result.
    """

    def shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        return {self.kind: (ROWS, width)}


@dataclass(frozen=True)
class Times(Operand):
    kind = "factor"


@dataclass(frozen=True)
class TimesAgain(Times):
    """A layer's second factor. BatchEnsemble scales both outputs and inputs."""

    kind = "factor2"


@dataclass(frozen=True)
class Mask(Operand):
    """Times what dropout makes of ones. It has no gradient."""

    kind = "mask"
    reads_input = False


@dataclass(frozen=True)
class Plus(Operand):
    kind = "term"
    reads_input = False


@dataclass(frozen=True)
class Gain(Step):
    """Times a number that cannot move into a weight, as in (h + block(h)) / √2."""

    by: float

    kind = "gain"
    reads_input = False


@dataclass(frozen=True)
class Offset(Step):
    """Plus a number, straight after an activation."""

    by: float

    kind = "offset"
    whole_rows = heavy = reads_input = False
    has_jets = True


IDENTITY, RELU, SKIP, ADD = Activation(), Activation("relu"), Skip(), Add()
TIMES, TIMES_AGAIN, MASK, PLUS = Times(), TimesAgain(), Mask(), Plus()
OPERANDS = (TIMES.kind, TIMES_AGAIN.kind, MASK.kind, PLUS.kind)  # their roles
NEVER_LEARNED = (MASK.kind, "mean", "variance")


def may_follow(steps: tuple[Step, ...], step: Step) -> bool:
    """Whether a layer that has `steps` can take one more. It has one of each kind at most.

    An activation that overflows stands alone. Autocast would hand its result to another step in
    fp32, where the kernels keep sums and saved values in half precision.
    """
    if steps and any(isinstance(x, Activation) and x.definition.overflows for x in (*steps, step)):
        return False
    if isinstance(step, Offset) and not (steps and isinstance(steps[-1], Activation)):
        return False
    if isinstance(step, (Norm, Affine)):  # they have the same roles
        return not any(isinstance(each, (Norm, Affine)) for each in steps)
    return all(each.kind != step.kind for each in steps)


@dataclass(frozen=True)
class Layer:
    """A Linear, and what follows it up to the next one: after a pre-norm block, (ADD, SKIP, norm).

    A front end gives sizes of 0, and dispatch reads them from each call's weights. For an ensemble
    it gives 1 member, and an input whose rows the members share out equally and in order.
    """

    inputs: int
    outputs: int
    bias: bool = True
    steps: tuple[Step, ...] = ()
    members: int = 0  # of an ensemble, in which each parameter has a member axis in front
    transposed: bool = False  # an ensemble's weight is [members, inputs, outputs]

    @property
    def activation(self) -> Activation:
        for step in self.steps:
            if isinstance(step, Activation):
                return step
        return IDENTITY

    @property
    def norm(self) -> Norm | None:
        return next((step for step in self.steps if isinstance(step, Norm)), None)

    @property
    def whole_rows(self) -> bool:
        return any(step.whole_rows for step in self.steps)

    @property
    def in_fp32(self) -> bool:
        return any(step.in_fp32 for step in self.steps)

    @property
    def heavy(self) -> bool:
        return any(step.heavy for step in self.steps)

    @property
    def ends_in_operand(self) -> bool:
        """With no sum or norm after it. At the end of a chain, such a step is best left to PyTorch.

        It would save one launch, add one to backward, and cost the kernels for higher derivatives.
        """
        found = False
        for step in self.steps:
            if isinstance(step, (Add, Norm)) or (isinstance(step, Affine) and step.eps is not None):
                found = False
            elif isinstance(step, (Operand, Affine, Gain)):
                found = True
        return found

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its parameters, by role. No other place says which there are, or in what order."""
        weight = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        shapes: dict[str, tuple[int, ...]] = {"weight": weight}
        if self.bias:
            shapes["bias"] = (self.outputs,)
        for step in self.steps:
            shapes.update(step.shapes(self.outputs))
        if self.members:
            return {k: x if k in OPERANDS else (self.members, *x) for k, x in shapes.items()}
        return shapes

    @property
    def generic(self) -> "Layer":
        return replace(self, steps=tuple(step.generic for step in self.steps if step != IDENTITY))

    def with_step(self, step: Step) -> "Layer":
        """In the place of the one of its kind, if there is one."""
        return replace(self, steps=tuple(step if x.kind == step.kind else x for x in self.steps))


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
    def members(self) -> int:
        """0 unless it is an ensemble."""
        return self.layers[0].members

    @cached_property
    def parameters(self) -> tuple[Slot, ...]:
        return tuple(
            Slot(index, role, shape)
            for index, layer in enumerate(self.layers)
            for role, shape in layer.shapes.items()
        )

    @cached_property
    def operands(self) -> tuple[int, ...]:
        """The slots that have a value for each row."""
        return tuple(at for at, slot in enumerate(self.parameters) if slot.role in OPERANDS)

    @cached_property
    def skips(self) -> tuple[tuple[int, int], ...]:
        """(the layer that sets a value aside, the layer that adds it). No cut may part the two."""
        sources = [index for index, layer in enumerate(self.layers) if SKIP in layer.steps]
        sums = [index for index, layer in enumerate(self.layers) if ADD in layer.steps]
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
    segment_layers: int = 2  # the most in a segment of backward. Only buffers.segmented sets it
    full_range: bool = False  # fp32 products may not be scaled into fp16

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
            SKIP in layer.steps[at:] or ADD in layer.steps[at:]
            for layer in self.chain.layers
            for at, step in enumerate(layer.steps)
            if isinstance(step, Norm | Affine)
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
            and not self.chain.members
            and WIDEST_HIDDEN < sizes[1] <= 2**22  # offsets within parameters are 32-bit
            and max(sizes[0], sizes[2]) * self.dtype.itemsize <= _STREAMED_END_BYTES
            and not any(layer.whole_rows for layer in self.chain.layers)
        )

    @cached_property
    def wide(self) -> bool:
        """No one kernel can hold it. planning/layerwise.py has the limits beyond."""
        inputs, *hidden, outputs = self.chain.sizes
        held = [*hidden, outputs] if self.chain.layers[-1].whole_rows else hidden
        fits = max(held, default=0) <= WIDEST_HIDDEN and max(inputs, outputs) <= WIDEST_END
        return not (fits or self.streamed)

    @cached_property
    def generic(self) -> "Call":
        """Without the activations' constants. Calls that agree in this share their kernels."""
        return replace(self, chain=Chain(tuple(layer.generic for layer in self.chain.layers)))

    def of_members(self, members: int, *, transposed: bool = False) -> "Call":
        layers = (replace(x, members=members, transposed=transposed) for x in self.chain.layers)
        return replace(self, chain=Chain(tuple(layers)))

    def in_full_range(self) -> "Call":
        return replace(self, tf32=False, full_range=self.dtype == torch.float32)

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
    chain = Chain(
        tuple(Layer(m, n, bias, () if after == IDENTITY else (after,)) for m, n, after in layers)
    )
    return Call(chain, dtype, dtype, dtype, tf32, training, (training,) * len(chain.parameters))


def call_with_steps(width: int, dtype: torch.dtype, hidden: Iterable[tuple[Step, ...]]) -> Call:
    """Hidden layers with these steps and then a head, in training."""
    layers = [Layer(width if at else 9, width, steps=own) for at, own in enumerate(hidden)]
    chain = Chain((*layers, Layer(width, 3)))
    wanted = tuple(slot.role not in NEVER_LEARNED for slot in chain.parameters)
    return Call(chain, dtype, dtype, dtype, False, True, wanted)
