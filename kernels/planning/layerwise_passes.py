"""Each pass over a chain as a list of launches, for the kernels of ops/layerwise.py.

Sizes are arguments and not constants, so a chain of any depth compiles a few small kernels, and
shares them with other chains. The chain's two ends are *matrices*, read and written as the caller
has them. Their columns may be in any units, so in fp32 they and their weights are split into TF32
parts, which need no scales.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusedmlp.kernels.chain import ADD, MASK, OPERANDS, SKIP, Call, Layer
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.buffers import layerwise_layout, training_layout
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.layerwise import BLOCK, blocks
from fusedmlp.kernels.planning.specs import (
    ABSENT,
    CONSTANTS,
    Boundary,
    Tile,
    entry_roles,
    padded,
    row_stride,
    specs_of,
    with_arguments,
)
from fusedmlp.kernels.planning.tilings import Configuration, Tiling

SPLIT_TOGETHER, UNITS_TO_SPLIT = 8, 16  # weights in one launch, and units in one program
_STEPS_TILE = 4096  # elements of whole rows
_BITS = 2**40 + 1  # in a signature, any 64-bit integer
_SCRATCH = ("skip_read", "skip_write", "dfactor", "dfactor2", "dterm")  # a Boundary's columns there


@dataclass(frozen=True)
class Product:
    """What layer_kernel is compiled for."""

    source: str  # of the left side: "operand", "matrix", or "result" if there is no product
    sink: str  # "operand" or "matrix"
    block_n: int
    block_k: int  # META's is that of the product which reads the result
    activation: str = "identity"
    slope: bool = False  # it multiplies by the activation's slope, and does not apply it
    bias: bool = False  # it adds the bias or, with `slope`, sums its gradient
    masked: bool = False  # dropout follows the activation
    saves: bool = False  # the pre-activation
    signed: bool = False  # ReLU is shut where the split operand is −0: a small value is +0 there
    ragged: bool = False  # some operand of the chain has padding
    curvature: str = ""  # "keep", "scale" or "add": see `Planner.tangent`


@dataclass(frozen=True)
class WeightGradient:
    """What layer_weight_gradient_kernel is compiled for."""

    source: str  # of the left side: "operand" or "matrix"
    block: int  # of that side's columns


@dataclass(frozen=True)
class Steps:
    """What the kernels for norms, skips and operands are compiled for."""

    boundary: Boundary
    sink: str
    adds: bool = False
    sets_aside: bool = False
    bias: bool = False  # backward sums its gradient


class Argument(NamedTuple):
    """The address of `base`, plus `each_row` × rows, plus `offset`."""

    base: str | int  # a buffer's name, an entry (specs.py), or "" for none
    kind: Any  # as in a launch's signature
    each_row: int = 0
    offset: int = 0


def _size(value: int, aligned: bool | None = None) -> Argument:
    """Triton compiles wide loads for a multiple of 16."""
    aligned = value % 16 == 0 if aligned is None else aligned
    return Argument("", 16 if aligned else 3, offset=value)


def _strides(layer: Layer) -> tuple[int, int]:
    """In its weight, from one output to the next and from one input to the next."""
    return (1, layer.outputs) if layer.transposed else (layer.inputs, 1)


def _from_first(**columns: int) -> tuple[int, dict[str, int]]:
    """Those that are present count from the first of them, so that equal layers share a kernel."""
    present = {name: column for name, column in columns.items() if column != ABSENT}
    first = min(present.values(), default=0)
    return first, {name: column - first for name, column in present.items()}


_NONE = Argument("", torch.float32)


class Value(NamedTuple):
    """[rows, width] in memory."""

    form: str  # "operand" or "matrix"
    width: int
    at: Argument
    scales: Argument = _NONE


class Sum(NamedTuple):
    """Fills `size` elements of the flat gradient with the sum of a buffer's rows."""

    buffer: str  # "dy", or one with a row for each share of the launch
    start: int
    size: int


@dataclass(frozen=True)
class Run:
    """One launch, of `blocks` programs for each member and each share of its rows."""

    kernel: str
    spec: Any
    tiling: Tiling  # with no `programs`, a share is one tile of rows
    blocks: int  # 0 for whole rows, where the grid has only the shares
    arguments: tuple[Any, ...]  # each an Argument or a list of them. The rows follow
    sums: tuple[Sum, ...] = ()
    layer: int = ABSENT  # whose weight it multiplies by, or finds the gradient of


@dataclass
class Pass:
    runs: list[Run] = field(default_factory=list)
    scratch: dict[str, tuple[int, int]] = field(default_factory=dict)  # columns, and more elements
    sums: list[Sum] = field(default_factory=list)  # of the caller's own matrices
    kept_columns: int = 0
    backward: bool = False  # its products sum over the weights' outputs
    weights: dict[int, Value] = field(default_factory=dict)  # by layer, once they are split

    def reserve(self, name: str, columns: int) -> str:
        self.scratch[name] = max(columns, self.scratch.get(name, (0, 0))[0]), 0
        return name


class Planner:
    """Each of the public methods makes a pass. `call` is generic."""

    def __init__(self, call: Call, configuration: Configuration, device: Device) -> None:
        if not layerwise.supports(call):
            raise ValueError("the kernels with one launch for each layer do not know this call")
        self.call, self.layers, self.members = call, call.chain.layers, call.chain.members or 1
        self.tiling = replace(configuration.forward, programs=0)
        self.scaled, self.planes = (
            call.tf32 or configuration.split_fp32,
            1 + configuration.split_fp32,
        )
        # Two programs of four warps then fit on a multiprocessor, and hide each other's waits.
        self.paired = not self.scaled and (device.architecture == 90 or self.tiling.warps == 4)
        self.operand_dtype = torch.float16 if self.scaled else call.dtype
        self.saved, self.last = layerwise.saved_layout(call)[0], len(self.layers) - 1
        self.ragged = any(size % BLOCK for size in call.chain.sizes[1 : max(2, self.last + 1)])
        layout = (training_layout if call.training else layerwise_layout)(call)
        # Autograd looks for operands' gradients in one place, whichever program ran.
        self.scratch = layout if layout.operands else layerwise_layout(call)
        numbers = itertools.count()
        self.entries = [{role: next(numbers) for role in entry_roles(x)} for x in self.layers]
        starts, size = {}, 0
        for slot, elements in layout.gradients:
            starts[slot], size = size, size + elements
        self.gradient_size = size
        self.starts = call.chain.by_layer(starts.get(x, ABSENT) for x in range(len(call.wanted)))
        self.curvatures = [0, *itertools.accumulate(layerwise.curvature_columns(call))]
        self._pass = Pass()

    def forward(self) -> Pass:
        """From "x" to "y". In training it fills "saved"."""
        call = self.call
        self._begin()
        h = self._matrix("x", call.chain.sizes[0], call.input_dtype)
        for index, layer in enumerate(self.layers):
            saved = self.saved[index]
            if index == self.last:
                result = self._matrix("y", layer.outputs, call.output_dtype)
            elif call.training:
                result = self._operand("saved", layer.outputs, saved.operand)
            else:
                result = self._relay(index)
            saves = call.training and saved.pre_activation != ABSENT
            if not layerwise.has_own_launch(layer):
                self._product(index, h, result, index, saves=saves)
            else:
                z = self._matrix("saved", layer.outputs, column=saved.pre_activation)
                z = z if saves else self._whole_rows(index)
                self._product(index, h, z, None)
                self._steps(index, z, result)
            h = result
        return self._pass

    def backward(self, curvature: str = "") -> Pass:
        """From "dy" to "dx" and the parameters' gradients, or with "keep" to "dx" and "kept"."""
        call, learning = self.call, curvature != "keep"
        lowest = 0 if call.input_gradient else [*map(bool, call.learned)].index(True)
        self._begin(lowest + (not call.input_gradient), backward=True)
        kept = self._kept()
        dz = self._matrix("dy", call.chain.sizes[-1], call.output_dtype)
        for index in range(self.last, lowest - 1, -1):
            layer, above = self.layers[index], None if index == self.last else index + 1
            bias = self._sum(index, "bias") if learning else ()
            if self._dy_is_gradient(index):
                self._pass.sums += [each._replace(buffer="dy") for each in bias]
            else:
                result = self._gradient(index) if learning else kept[index]
                if not layerwise.has_own_launch(layer):
                    self._product(above, dz, result, index, bias, slope=True, curvature=curvature)
                elif above is None:
                    self._steps_backward(index, dz, result, bias)
                else:
                    self._product(above, dz, self._whole_rows(index), None)
                    self._steps_backward(index, self._whole_rows(index), result, bias)
                dz = result
            if learning:
                self._weight_gradient(index, dz, self._input_of(index))
        if call.input_gradient:
            self._product(0, dz, self._matrix("dx", call.chain.sizes[0]), None)
        return self._pass

    def tangent(self) -> Pass:
        """From a "direction" of x to the output's change, "y", and the weights' gradients.

        A loss on dx = backward("keep") is a function of that change. Where an activation is curved,
        "keep" has left its second derivative times the gradient after it. Here that is scaled by
        the pre-activation's change, into "bends", and backward("add") adds those on its way down.
        """
        self._begin()
        kept, change = self._kept(), self._matrix("direction", self.call.chain.sizes[0])
        for index, layer in enumerate(self.layers):
            self._weight_gradient(index, kept[index], change)
            result = self._matrix("y", layer.outputs) if index == self.last else self._relay(index)
            self._product(index, change, result, index, slope=True, curvature="scale")
            change = result
        return self._pass

    # Places in memory.

    def _at(self, buffer: str, column: int = 0, dtype: torch.dtype | None = None) -> Argument:
        return Argument(buffer, dtype or self.call.dtype, column * self.call.dtype.itemsize)

    def _matrix(
        self, buffer: str, width: int, dtype: torch.dtype | None = None, column: int = 0
    ) -> Value:
        return Value("matrix", width, self._at(buffer, column, dtype))

    def _operand(self, buffer: str, width: int, column: int = 0) -> Value:
        scales = self._at(buffer, column + blocks(width) * BLOCK) if self.scaled else _NONE
        return Value("operand", width, self._at(buffer, column, self.operand_dtype), scales)

    def _relay(self, index: int) -> Value:
        """Two buffers take turns."""
        width = self.layers[index].outputs
        columns = layerwise.operand_columns(self.call, width)
        return self._operand(self._pass.reserve(f"relay {index % 2}", columns), width)

    def _whole_rows(self, index: int) -> Value:
        width = self.layers[index].outputs
        return self._matrix(self._pass.reserve("whole rows", width), width)

    def _input_of(self, index: int) -> Value:
        width = self.layers[index].inputs
        if not index:
            return self._matrix("x", width)
        return self._operand("saved", width, self.saved[index - 1].operand)

    def _dy_is_gradient(self, index: int) -> bool:
        return 0 < index == self.last and not self.layers[index].steps

    def _gradient(self, index: int) -> Value:
        """Of a Linear's result. A weight's gradient needs one side that is an operand."""
        if 0 < index == self.last:
            width = self.layers[index].outputs
            return self._matrix(self._pass.reserve("last gradient", width), width)
        return self._relay(index)

    def _kept(self) -> list[Value]:
        """As `_gradient`, in a buffer that outlives the pass. The curvatures come first in it."""
        found, column = [], self.curvatures[-1]
        for index, layer in enumerate(self.layers):
            if self._dy_is_gradient(index):
                found.append(self._matrix("dy", layer.outputs))
            elif 0 < index == self.last:
                found.append(self._matrix("kept", layer.outputs, column=column))
                column += row_stride(layer.outputs)
            else:
                found.append(self._operand("kept", layer.outputs, column))
                column += layerwise.operand_columns(self.call, layer.outputs)
        self._pass.kept_columns = column
        return found

    def _entry(self, index: int, role: str) -> Argument:
        kinds = {CONSTANTS: _BITS, **dict.fromkeys(OPERANDS, self.call.dtype)}
        kind = kinds.get(role, self.call.parameter_dtype)
        return Argument(self.entries[index].get(role, ""), kind)

    def _sum(self, index: int, *roles: str) -> tuple[Sum, ...]:
        """For those that are asked for. They are neighbours in the flat gradient."""
        layer, learned = self.layers[index], self.call.learned[index]
        if not (asked := [role for role in roles if role in learned]):
            return ()
        size = sum(math.prod(layer.shapes[role]) for role in asked)
        return (Sum(f"sums of {roles[0]}", self.starts[index][asked[0]], size),)

    # Launches.

    def _begin(self, lowest: int = 0, *, backward: bool = False) -> None:
        """A pass first makes its weights operands, whose rows are the products' columns."""
        self._pass, slots, offset = Pass(backward=backward), list[list[Argument]](), 0
        order = range(self.last, lowest - 1, -1) if backward else range(self.last + 1)
        # The first meets a matrix, but for the one Linear of a chain on the way back.
        in_tf32 = self.scaled and not (backward and self.last == 0)
        for index in order:
            layer = self.layers[index]
            units, terms, strides = layer.outputs, layer.inputs, _strides(layer)
            span = layerwise.span_after(self.call, index)
            if backward:
                units, terms, strides = terms, units, strides[::-1]
                span = blocks(units) * BLOCK
            dtype = torch.float32 if in_tf32 and not slots else self.operand_dtype
            at = Argument("weights", dtype, offset=offset)
            offset += self.members * span * blocks(terms) * self.planes * BLOCK * dtype.itemsize
            scales = Argument("weights", torch.float32, offset=offset)
            offset += self.members * span * 4
            self._pass.weights[index] = Value("operand", terms, at, scales)
            sizes = [_size(each, False) for each in (span, units, terms, *strides)]
            places = at._replace(kind=self.operand_dtype), scales
            slots.append([self._entry(index, "weight"), *places, *sizes])
        self._pass.scratch["weights"] = 0, offset // self.call.dtype.itemsize
        tiling = replace(self.tiling, warps=4, stages=1)
        for first in range(0, len(slots), SPLIT_TOGETHER):
            group = slots[first : first + SPLIT_TOGETHER]
            across = max(slot[3].offset for slot in group) // UNITS_TO_SPLIT
            filled = (group * SPLIT_TOGETHER)[:SPLIT_TOGETHER]
            sizes = [_size(across, False), _size(int(in_tf32 and not first), False)]
            arguments = *map(list, zip(*filled, strict=True)), *sizes
            self._pass.runs.append(
                Run("split_weights", None, tiling, across * len(group), arguments)
            )

    def _product(
        self,
        index: int | None,  # of the weight
        left: Value,
        result: Value,
        activated: int | None,  # the layer whose activation follows
        sums: tuple[Sum, ...] = (),
        **options: Any,
    ) -> None:
        source, backward = "result" if index is None else left.form, self._pass.backward
        tiling, block_k = replace(self.tiling, programs=1), self.tiling.block_k
        if source != "operand":  # as many bytes as an operand's part, or the least
            block_k = block_k * self.operand_dtype.itemsize // left.at.kind.itemsize
            block_k = block_k if left.width > 16 else 16
        elif self.paired:
            tiling = replace(tiling, warps=4, programs=2)
        spec = Product(source, result.form, BLOCK, max(block_k, 16), **options)
        if index is None or not backward:
            own = self.last if index is None else index
            spec = replace(spec, block_n=layerwise.block_after(self.call, own))
        if result.form == "operand":
            spec = replace(spec, ragged=self.ragged)

        bias = mask = pre = curve = bend = _NONE
        constants = Argument("", _BITS)
        if sums:
            spec, bias = replace(spec, bias=True), Argument(sums[0].buffer, _BITS)
        elif index is not None and self.layers[index].bias and not (spec.slope or backward):
            spec, bias = replace(spec, bias=True), self._entry(index, "bias")
        if activated is not None:
            activation, saved = self.layers[activated].activation, self.saved[activated]
            spec = replace(spec, activation=activation.name)
            constants = self._entry(activated, CONSTANTS)
            if MASK in self.layers[activated].steps:
                spec, mask = replace(spec, masked=True), self._entry(activated, MASK.kind)
            if saved.pre_activation != ABSENT and (spec.saves or spec.slope):
                pre = self._at("saved", saved.pre_activation)
            elif activation.name == "relu" and self.call.training:
                spec = replace(spec, signed=self.scaled)
                pre = self._input_of(activated + 1).at
            if not activation.definition.curved:
                spec = replace(spec, curvature="")
            if spec.curvature in ("keep", "scale"):
                curve = self._at("kept", self.curvatures[activated])
            if spec.curvature in ("scale", "add"):
                bend = self._at("bends", self.curvatures[activated])

        weight = Value("operand", 0, _NONE) if index is None else self._pass.weights[index]
        aligned = not self.ragged if result.form == "operand" and not spec.masked else None
        arguments = (
            left.at, left.scales, weight.at, weight.scales, result.at, result.scales,
            bias, mask, pre, curve, bend, constants,
            _size(left.width, False if source == "operand" else None), _size(result.width, aligned),
        )  # fmt: skip
        across, layer = blocks(result.width, spec.block_n), ABSENT if index is None else index
        self._pass.runs.append(Run("layer", spec, tiling, across, arguments, sums, layer))

    def _weight_gradient(self, index: int, dz: Value, h: Value) -> None:
        if not (sums := self._sum(index, "weight")):
            return
        left, right, strides = dz, h, _strides(self.layers[index])
        if h.form == "matrix":
            left, right, strides = h, dz, strides[::-1]
        tiling, block = replace(self.tiling, programs=1), min(self.tiling.rows, BLOCK)
        if left.form == "matrix" and (self.scaled or left.width <= 64):
            tiling, block = replace(tiling, warps=4, programs=2, block_k=32), min(block, 64)
        elif not self.scaled:
            tiling = replace(tiling, programs=2)
        arguments = (
            left.at, left.scales, right.at, right.scales, Argument(sums[0].buffer, _BITS),
            _size(left.width, None if left.form == "matrix" else False),
            *(_size(each, False) for each in (right.width, *strides)),
        )  # fmt: skip
        across = blocks(left.width, block) * blocks(right.width)
        spec, tiling = WeightGradient(left.form, block), replace(tiling, rows=tiling.block_k)
        self._pass.runs.append(
            Run("layer_weight_gradient", spec, tiling, across, arguments, sums, index)
        )

    def _whole_row_launch(
        self, index: int, result: Value, **places: int
    ) -> tuple[Steps, Tiling, list[Argument]]:
        layer = self.layers[index]
        tile, roles = Tile(0, max(padded(layer.outputs), BLOCK)), entry_roles(layer)
        boundary = replace(specs_of([layer])[1], stride=layer.outputs, tiles=(tile,), **places)  # type: ignore[arg-type]
        boundary, entries = with_arguments(boundary)
        spec = Steps(boundary, result.form, ADD in layer.steps, SKIP in layer.steps)
        tiling = replace(self.tiling, rows=_STEPS_TILE // tile.size, warps=8, stages=1)
        return spec, tiling, [self._entry(index, roles[each]) for each in entries]

    def _steps(self, index: int, z: Value, result: Value) -> None:
        def skip(step: object) -> Argument:
            """Two buffers take turns."""
            if step not in self.layers[index].steps:
                return _NONE
            place = [pair[step == ADD] for pair in self.call.chain.skips].index(index)
            columns = z.width * self.call.skip_dtype.itemsize // self.call.dtype.itemsize
            name = self._pass.reserve(f"skip {place % 2}", columns)
            return self._at(name, dtype=self.call.skip_dtype)

        saves = self.call.training and self.saved[index].sum != ABSENT
        spec, tiling, entries = self._whole_row_launch(
            index, result, saved_sum=0 if saves else ABSENT
        )
        total = self._at("saved", self.saved[index].sum) if saves else _NONE
        arguments = z.at, skip(ADD), skip(SKIP), total, result.at, result.scales, entries
        self._pass.runs.append(Run("steps", spec, tiling, 0, arguments))

    def _steps_backward(self, index: int, dh: Value, result: Value, bias: tuple[Sum, ...]) -> None:
        saved, learned = self.saved[index], self.call.learned[index]
        start, places = _from_first(saved=saved.pre_activation, saved_sum=saved.sum)
        own = self.scratch.boundaries[index + 1]
        slot, slots = _from_first(**{name: getattr(own, name) for name in _SCRATCH})
        norm_roles, size = [x for x in ("scale", "shift") if x in learned], own.members * own.width
        places |= slots | {f"d{role}": place * size for place, role in enumerate(norm_roles)}

        spec, tiling, entries = self._whole_row_launch(index, result, **places)
        norm = self._sum(index, "scale", "shift")
        arguments = (
            dh.at, self._at("saved", start),
            self._at("scratch", slot) if slots else _NONE,
            result.at, result.scales,
            *(Argument(own[0].buffer if own else "", _BITS) for own in (bias, norm)),
            entries,
        )  # fmt: skip
        spec, tiling = replace(spec, bias=bool(bias)), replace(tiling, programs=4)
        self._pass.runs.append(Run("steps_backward", spec, tiling, 0, arguments, bias + norm))
