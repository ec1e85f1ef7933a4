"""Reading one layer of a graph: a product, and then one step at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusedmlp.graph import operands, spellings
from fusedmlp.graph.nodes import (
    has_gradient,
    operation,
    returns_its_argument,
    same_sizes,
    tensor,
    value,
)
from fusedmlp.graph.operands import Dropout, Given
from fusedmlp.graph.spellings import Factor, Nonlinearity, Product
from fusedmlp.kernels.chain import (
    ADD,
    IDENTITY,
    MASK,
    PLUS,
    SKIP,
    TIMES,
    TIMES_AGAIN,
    Activation,
    Affine,
    Gain,
    Layer,
    Offset,
    Step,
    may_follow,
)
from fusedmlp.kernels.planning.layerwise import WIDEST_END, WIDEST_HIDDEN

# A factor moves into a weight only where that cannot overflow or vanish in the weight's dtype.
_LARGEST_FACTOR = 2.0**20
_LARGEST_FACTOR_IN_FP16 = 64.0
_NO_ACTIVATION = Nonlinearity()


@dataclass(frozen=True)
class Shortcut:
    """A value that is set aside, and the node that will add it."""

    source: fx.Node
    sum: fx.Node
    dtype_kept: bool


@dataclass(frozen=True)
class Reading:
    """A layer, as far as its nodes have been read."""

    nodes: tuple[fx.Node, ...]
    product: Product
    bias: fx.Node | None
    weight_factors: tuple[Factor, ...] = ()
    bias_factors: tuple[Factor, ...] = ()
    pending: tuple[Factor, ...] = ()  # read, and waiting for something to take them
    steps: tuple[Step, ...] = ()  # as in Layer, without the activation's constants
    activation: Nonlinearity = _NO_ACTIVATION
    given: tuple[Given | Dropout, ...] = ()  # for the slots of its steps
    skip: Shortcut | None = None  # the one that is live
    # Under autocast, a bias that is added by hand gives fp32, where a Linear gives half.
    dtype_kept: bool = True

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def can_be_last(self) -> bool:
        return self.dtype_kept and not self.pending and not self.skip

    @property
    def is_narrow(self) -> bool:
        outputs = self.product.sizes[1]
        return isinstance(outputs, int) and outputs <= WIDEST_HIDDEN

    @property
    def can_fold(self) -> bool:
        """Whether the pending factors may move into a weight."""
        constants = [each for each in self.pending if isinstance(each.by, float)]
        size = abs(constant_product(constants) or 0)
        if value(self.nodes[0]).dtype != torch.float16:
            changing = (each for each in self.pending if each not in constants)
            return 1 / _LARGEST_FACTOR <= size <= _LARGEST_FACTOR and all(map(_is_tame, changing))
        known = len(constants) == len(self.pending)
        return known and 1 / _LARGEST_FACTOR_IN_FP16 <= size <= _LARGEST_FACTOR_IN_FP16

    @property
    def operands(self) -> list[fx.Node]:
        factors = [each.by for each in self.weight_factors + self.pending]
        taken = [
            x for each in self.given if isinstance(each, Given) for x in (each.node, each.less)
        ]
        given = (self.product.weight, self.bias, *taken, *factors, *self.activation.constants)
        return [each for each in given if isinstance(each, fx.Node)]

    def layer(self, activation: Activation = IDENTITY) -> Layer:
        stacked = min(self.product.members, 1), self.product.read_transposed
        return Layer(0, 0, self.bias is not None, self.steps, *stacked).with_step(activation)

    def readers(self) -> list[fx.Node]:
        """Of the result, apart from the sum that it was set aside for."""
        waiting = self.skip.sum if self.skip and self.skip.source is self.result else None
        return [each for each in self.result.users if each is not waiting]


def _is_tame(factor: Factor) -> bool:
    """Weights that are divided by 0 sum to NaN, where eager has a hard gate.

    Dynamo traces again when a number leaves the range. A tensor's value cannot be seen in time.
    """
    by = value(factor.by)
    if isinstance(by, torch.Tensor) or not spellings.is_constant(factor.by):
        return not factor.divides
    return bool(abs(by) >= 1 / _LARGEST_FACTOR if factor.divides else abs(by) <= _LARGEST_FACTOR)


def constant_product(factors: Sequence[Factor]) -> float | None:
    """None if one of them is zero or is known only at run time."""
    numbers = [(each.by, each.divides) for each in factors if isinstance(each.by, float)]
    if len(numbers) < len(factors) or any(by == 0 for by, _ in numbers):
        return None
    return math.prod(1 / by if divides else by for by, divides in numbers)


def extended(reading: Reading) -> Reading | None:
    """With the step that follows, if the kernels can take it."""
    z, readers = reading.result, reading.readers()
    if formula := spellings.gated(z, readers) or spellings.squareplus(z, readers):
        return _activated(_by_hand(reading, *formula[1]), formula[0])
    if mixed := operands.mixture(z, readers):
        return _mixed(reading, *mixed)
    if len(readers) != 1:
        return _set_aside(reading, readers)
    (node,) = readers
    longer = replace(reading, nodes=(*reading.nodes, node))
    if spellings.is_idle(node, z):
        return longer
    if reading.skip and node is reading.skip.sum:
        return _added(longer, reading.skip, z)
    if reading.steps[-1:] == (SKIP,) and returns_its_argument(node):
        return None  # an idle dropout hands on the very tensor that was set aside
    if activation := spellings.activation(node):
        return _activated(longer, activation)
    product = reading.product
    if found := spellings.normalisation(node, z, product) or operands.batch_norm(node, z, product):
        return _with_step(longer, found[0], *map(Given, found[1]))
    if not product.channels_first and (dropout := operands.dropout(node, z)):
        return _with_step(longer, MASK, dropout)
    if (by := spellings.offset(node, z)) is not None:
        return _with_step(longer, Offset(by))
    if factor := spellings.factor(node, z):
        pending = reading.pending if factor.by == 1 else (*reading.pending, factor)
        return replace(_by_hand(reading, node), pending=pending)
    if (other := spellings.multiplier(node, z)) is not None:
        return _with_tensor(reading, node, other, multiplies=True)
    other = spellings.added(node, z)
    if reading.bias is None and not reading.steps and _is_vector(other, reading):
        folded = _folded(_by_hand(reading, node))
        return folded and replace(folded, bias=other, bias_factors=())
    return _with_tensor(reading, node, other, multiplies=False)


def _is_vector(other: Any, reading: Reading) -> bool:
    of = reading.product
    return not of.channels_first and spellings.is_bias(other, of, reading.result)


def _takes(reading: Reading, other: Any, result: fx.Node) -> bool:
    """An operand's strides may pass on to the result, and a chain's result is contiguous."""
    return operands.fits(other, reading.result, reading.nodes[0]) and (
        reading.product.channels_first or value(result).is_contiguous()
    )


def _with_tensor(
    reading: Reading, node: fx.Node, other: Any, *, multiplies: bool
) -> Reading | None:
    """A vector is applied to the columns, which spares its gradient a trip through memory."""
    if tensor(other) is None or tensor(node) is None:
        return None
    longer = _by_hand(reading, node)
    given = Given(other, kept=multiplies and has_gradient(reading.result))
    if _is_vector(other, reading):
        if not (multiplies or reading.pending) and reading.steps[-1:] == (Affine(shift=False),):
            return _with_step(replace(longer, steps=reading.steps[:-1]), Affine(), given)
        if affine := _with_step(longer, Affine(multiplies, not multiplies), given):
            return affine
    if not _takes(reading, other, node):
        return None
    return _with_step(longer, TIMES if multiplies else PLUS, replace(given, per_row=True))


def _mixed(reading: Reading, u: Any, v: Any, nodes: list[fx.Node]) -> Reading | None:
    """z·u + (1 − z)·v is z·(u − v) + v."""
    if tensor(nodes[-1]) is None or not all(_takes(reading, each, nodes[-1]) for each in (u, v)):
        return None
    scaled = _with_step(_by_hand(reading, *nodes), TIMES, Given(u, less=v, per_row=True))
    kept = has_gradient(reading.result)
    return scaled and _with_step(scaled, PLUS, Given(v, kept, per_row=True))


def _by_hand(reading: Reading, *nodes: fx.Node) -> Reading:
    """With nodes that the chain will compute in another way."""
    kept = reading.dtype_kept and value(nodes[-1]).dtype == value(reading.result).dtype
    return replace(reading, nodes=(*reading.nodes, *nodes), dtype_kept=kept)


def _folded(reading: Reading) -> Reading | None:
    """With the pending factors in its weight and bias or, after a step, as a step."""
    if not reading.pending:
        return reading
    if reading.steps:
        (first, *more), rest = reading.pending, replace(reading, pending=())
        if (by := constant_product(reading.pending)) is not None:
            return _with_step(rest, Gain(by)) if reading.can_fold else None
        fits = not (more or first.divides) and _takes(reading, first.by, reading.result)
        return _with_step(rest, TIMES, Given(first.by, False, per_row=True)) if fits else None  # type: ignore[arg-type]
    if not reading.can_fold:
        return None
    return replace(
        reading,
        weight_factors=reading.weight_factors + reading.pending,
        bias_factors=reading.bias_factors + reading.pending,
        pending=(),
    )


def _with_step(reading: Reading, step: Step, *given: Given | Dropout) -> Reading | None:
    folded = _folded(reading)
    if folded and step == TIMES and TIMES in folded.steps:
        step = TIMES_AGAIN
    if (
        not folded
        or not may_follow(folded.steps, step)
        or (step.whole_rows and not reading.is_narrow)
    ):
        return None
    return replace(folded, steps=(*folded.steps, step), given=(*folded.given, *given))


def _activated(reading: Reading, activation: Nonlinearity) -> Reading | None:
    if activation.name == "sine" and (frequency := _frequency(reading.pending)) is not None:
        reading, activation = replace(reading, pending=()), Nonlinearity("sine", (frequency,))
    return _with_step(replace(reading, activation=activation), Activation(activation.name))


def _frequency(factors: Sequence[Factor]) -> float | fx.Node | None:
    if len(factors) == 1 and not factors[0].divides and spellings.is_constant(factors[0].by):
        return factors[0].by
    return constant_product(factors)


def _set_aside(reading: Reading, readers: Sequence[fx.Node]) -> Reading | None:
    """If this is where a residual block starts. The chain has to reach the sum, or end here."""
    if len(readers) != 2 or reading.skip or operation(max(readers)) not in ("add", "add_"):
        return None
    inputs = reading.product.sizes[0]
    if isinstance(inputs, int) and inputs > WIDEST_END:
        return None  # PyTorch takes this layer, and would have to take all the blocks with it
    skip = Shortcut(reading.result, max(readers), reading.dtype_kept)
    return _with_step(replace(reading, skip=skip), SKIP)


def _added(reading: Reading, skip: Shortcut, z: fx.Node) -> Reading | None:
    node = reading.result
    is_sum = spellings.added(node, z) is skip.source or spellings.added(node, skip.source) is z
    same_width = same_sizes(value(z).shape, value(skip.source).shape)
    if not (is_sum and same_width) or SKIP in reading.steps:
        return None
    promoted = torch.promote_types(value(z).dtype, value(skip.source).dtype)
    kept = reading.dtype_kept and skip.dtype_kept and value(node).dtype == promoted
    return _with_step(replace(reading, skip=None, dtype_kept=kept), ADD)
