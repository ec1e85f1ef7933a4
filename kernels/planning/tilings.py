"""The configurations on offer for a call.

They were chosen by their machine code (docs/contributing/kernels.md), and no GPU has timed them
yet. The order within each list is a guess, which the race corrects on the user's device.
"""

from dataclasses import dataclass, replace

from fusedmlp.kernels.chain import Activation, Call
from fusedmlp.kernels.planning import layerwise
from fusedmlp.kernels.planning.buffers import forward_plan, segmented, training_layout
from fusedmlp.kernels.planning.devices import Device
from fusedmlp.kernels.planning.specs import Loop, padded

# They are unrolled. More of them spill, or take too long to compile.
_MOST_RESIDENT_LAYERS, _MOST_SMOOTH_RESIDENT_LAYERS = 20, 5


@dataclass(frozen=True)
class Tiling:
    rows: int  # BLOCK_M
    columns: int  # of the widest tile
    warps: int
    stages: int = 2  # of the pipeline that loads ahead
    block_k: int = 128  # the most that one product sums over
    unroll: int = 1  # forward: layers in one iteration of the loop over equal layers
    programs: int = 1  # for each multiprocessor, where a program takes several tiles
    weights: str = "in place"  # forward: or "packed" (ops/pack.py), or "resident" (ops/forward.py)
    staged: bool = False  # forward: activations pass through the L2 cache (jit/linear.py)
    layerwise: bool = False  # one launch for each layer (ops/layerwise.py)
    rows_outside: bool = False  # backward: a tile passes through a whole loop of layers at once

    def __str__(self) -> str:
        if self.layerwise:
            return f"{self.rows}×{self.columns} w{self.warps} s{self.stages} layerwise"
        words = [f"{self.rows}×{self.columns} w{self.warps} s{self.stages}"]
        words += [self.weights] * (self.weights != "in place") + ["staged"] * self.staged
        return " ".join(words + ["rows outside"] * self.rows_outside)


@dataclass(frozen=True)
class Configuration:
    forward: Tiling
    backward: Tiling | None = None
    split_fp32: bool = False  # three fp16 products stand in for one in fp32 (jit/matmul.py)

    def __str__(self) -> str:
        backward = f", backward {self.backward}" if self.backward else ""
        backward = "" if self.forward.layerwise else backward
        return f"{self.forward}{backward}{', split' * self.split_fp32}"


LAYERWISE_LAST_RESORT = Tiling(32, layerwise.BLOCK, 4, block_k=16, layerwise=True)
FEW_ROWS = Configuration(Tiling(2, 128, 8, 1, programs=2, staged=True))  # ops/few_rows.py
_MOST_INPUTS_OF_FEW_ROWS = 512  # they are held in registers


def takes_few_rows(call: Call) -> bool:
    """Inference in full fp32, with a hidden layer of 65 to 256 and no step but activations."""
    steps = {type(step) for layer in call.chain.layers for step in layer.steps}
    return (
        layerwise.is_offered(call)
        and not (call.wide or call.training or call.tf32 or call.order or call.chain.members)
        and steps <= {Activation}
        and call.chain.sizes[0] <= _MOST_INPUTS_OF_FEW_ROWS
    )


def candidates(call: Call, device: Device, *, few_rows: bool) -> list[Configuration]:
    """The likeliest winner first. With `few_rows`, inference takes one launch where it can."""
    if not layerwise.is_offered(call):
        found = _in_one_kernel(call, device, few_rows)
    elif call.wide or call.training:
        found = [by_layer(call, device)]
    else:  # it moves more through memory, which may lose on a consumer card
        found = _in_one_kernel(call, device, few_rows)
        if not few_rows:
            found.append(by_layer(call, device))
        elif takes_few_rows(call) and device.kind != "interpreter":  # which it would take minutes
            found.append(FEW_ROWS)
    return found + [last_resort(call)] * found[0].split_fp32


def by_layer(call: Call, device: Device) -> Configuration:
    split = call.dtype.itemsize == 4 and not call.tf32
    block_k = 32 if split and device.architecture != 90 else 64
    tiling = Tiling(128, layerwise.BLOCK, 8, 3, block_k, layerwise=True)
    return Configuration(tiling, tiling if call.training else None, split)


def _in_one_kernel(call: Call, device: Device, few_rows: bool) -> list[Configuration]:
    half, call = call.dtype.itemsize == 2, segmented(call, device)
    many, few = (_half_forward if half else _fp32_forward)(call, device)
    # Packing knows no members, and the resident kernel has not been proved with them.
    forwards = few if few_rows or call.chain.members else many or few
    if call.chain.operands:  # a pipeline would load them ahead too, and overflow shared memory
        forwards = [each if each.staged else replace(each, stages=1) for each in forwards]
    if device.has_tensor_memory and not call.streamed:
        most = _rows_in_tensor_memory(call)
        forwards = [replace(each, rows=min(each.rows, most)) for each in forwards]
    forwards = list(dict.fromkeys(forwards))
    found = [Configuration(each, split_fp32=not (half or call.tf32)) for each in forwards]
    if call.training:
        backwards = (_half_backward if half else _fp32_backward)(call, device, few_rows)
        # Each is paired with one of the other kind, and the last of the shorter list repeats.
        found += found[-1:] * (len(backwards) - len(found))
        backwards += backwards[-1:] * (len(found) - len(backwards))
        found = [replace(a, backward=b) for a, b in zip(found, backwards, strict=True)]
    return found


def stays_in_registers(call: Call, loop: Loop) -> bool:
    """Whether backward may take a tile through this whole loop: plain fp32 layers of 33 to 64."""
    segment, steps = loop.body[0], {type(x) for layer in call.chain.layers for x in layer.steps}
    return (
        call.dtype.itemsize == 4
        and not (call.tf32 or call.chain.members)
        and layerwise.knows(call)
        and steps <= {Activation}
        and max(call.chain.sizes) <= 64
        and all(call.wanted)
        and loop.iterations > 1
        and len(loop.body) == len(segment.linears) == 1
        and segment.on_chip
        and not (segment.first or segment.last)
    )


def last_resort(call: Call) -> Configuration:
    """It has no wgmma, which is what the reports of wrong results on Hopper have in common."""
    width = _width(call)
    if call.wide:
        forward = backward = LAYERWISE_LAST_RESORT
    elif call.dtype.itemsize == 4:
        forward = Tiling(32, max(width, 64), 8, block_k=16, programs=4, staged=True)
        forward = Tiling(32, 32, 8, 1) if call.streamed else forward
        backward = Tiling(32, 32 if call.streamed else 64, 8, 1, block_k=32, programs=2)
    else:
        forward = Tiling(32 if width <= 128 else 16, 64, 2, 1, 64)
        backward = Tiling(32, 64, 2, 1, 64, programs=4)
    return Configuration(forward, backward if call.training else None)


def _width(call: Call) -> int:
    """Of the widest layer that the forward kernel holds whole."""
    sizes = call.chain.sizes
    if call.streamed:
        return padded(max(sizes[0], sizes[2]))
    return padded(max(sizes[1 : None if call.chain.layers[-1].whole_rows else -1], default=64))


def _rows_in_tensor_memory(call: Call) -> int:
    """The tallest forward tile that fits it. Each layer of a loop gets accumulators of its own.

    Tiles of 32 rows keep theirs in registers.
    """
    loops = forward_plan(call, Configuration(Tiling(64, 128, 4))).loops
    layers = max(2 if call.chain.skips else 1, *(len(loop.body) for loop in loops))
    return max(32, 2**14 // padded(_width(call) * layers))


def _plain(call: Call) -> bool:
    return not any(layer.heavy for layer in call.chain.layers)


def _cheap(call: Call) -> bool:
    return all(layer.activation.cheap for layer in call.chain.layers[:-1])


def _awkward(call: Call) -> bool:
    """Its weights have to be cast, or read two bytes at a time."""
    return call.parameter_dtype != call.dtype or any(x % 16 for x in call.chain.sizes[1:-1])


def _resident(call: Call, device: Device) -> list[Tiling]:
    sizes, layers = call.chain.sizes, call.chain.layers
    weights = 2 * sum(padded(layer.inputs) * padded(layer.outputs) for layer in layers)
    # Beside the weights there is a tile of the input, and one on its way out.
    rows = 256 if device.architecture == 90 else 128
    tiles = rows * (2 * padded(sizes[0]) * call.input_dtype.itemsize + 128)
    most = _MOST_RESIDENT_LAYERS if _cheap(call) else _MOST_SMOOTH_RESIDENT_LAYERS
    if (
        max(sizes) > 64
        or not (_plain(call) and 1 < len(layers) <= most)
        or weights + tiles > device.shared_memory
        or device.has_tensor_memory  # which has no room for unrolled layers
    ):
        return []
    # 16 warps have no registers to spare for casts, masks or saving.
    warps = 8 if call.training or _awkward(call) else rows // 16
    paired = 2 * (weights + tiles // 2) <= device.shared_memory
    if device.multiplies_in_registers and paired and _cheap(call) and not _awkward(call):
        warps = 4  # a warp loads the whole weight, however few its rows
    return [Tiling(rows, 64, warps, programs=256 // rows, weights="resident")]


def _half_forward(call: Call, device: Device) -> tuple[list[Tiling], list[Tiling]]:
    """Those for many rows, and those for few."""
    width, hopper = _width(call), device.architecture == 90
    if call.streamed:
        return [], [Tiling(128, 64, 4 if width <= 64 else 8), Tiling(64, 64, 4)]
    if width > 128:
        return _widest_half_forward(call, device)

    # With mma.sync an activation stays in registers only if two layers share an iteration.
    unroll = 1 if hopper or device.has_tensor_memory else 2
    layers = (
        2
        if call.chain.skips
        else max(unroll, call.segment_layers * (call.training and width <= 64))
    )
    loops = forward_plan(call, Configuration(Tiling(64, 128, 4, unroll=unroll))).loops
    layers = max(layers, *(len(loop.body) for loop in loops))
    layer_bytes = width * width * layers

    def fitted(tiling: Tiling) -> Tiling:
        """With as many of its stages as shared memory holds."""
        element = 2 if tiling.weights == "packed" else call.parameter_dtype.itemsize
        ends = min(call.chain.sizes[0], 64) * (tiling.rows + width) * call.input_dtype.itemsize
        room = device.shared_memory - 2 * tiling.rows * width * call.training - 2**14
        buffers = room // (layer_bytes * element) if 2 * ends <= room else 0
        two_stages = 2 if unroll == 1 else 1  # mma.sync reads into registers, and frees its buffer
        stages = tiling.stages if buffers >= 3 else 2 if buffers >= two_stages else 1
        if device.has_tensor_memory and width > 64 and layers > 1:
            stages = 1  # a pipeline would give each layer accumulators of its own
        return replace(tiling, unroll=unroll, stages=stages)

    if width > 64:
        # A skip takes registers, and twice as many in fp32.
        rows = 128 if call.skip_dtype == call.dtype else 64
        few = [Tiling(128, 128, 8) if _plain(call) else Tiling(rows, 64, 8)]
        large = Tiling(256, 128, 16) if hopper and _plain(call) and not call.training else few[0]
    else:
        large = Tiling(128, 64, 4) if _plain(call) else Tiling(128, 64, 8)
        few = [Tiling(64, 64, 4), large]
    # In place, a loop loads an address before a weight, and takes five stages to have two weights
    # under way.
    packed, large = replace(large, stages=3, weights="packed"), replace(large, stages=5)
    # With mma.sync, the addresses and the casts of the bias are a sixth of a narrow layer's work.
    many = [packed, large] if device.multiplies_in_registers and width <= 64 else [large, few[-1]]
    many = [packed, few[-1]] if _awkward(call) else many
    return [*_resident(call, device), *map(fitted, many)], [fitted(each) for each in few]


def _widest_half_forward(call: Call, device: Device) -> tuple[list[Tiling], list[Tiling]]:
    if device.has_tensor_memory:
        return [], [Tiling(64, 128, 4, 1)]  # 128 rows would not fit in its tensor memory
    # A whole layer's weights, loaded ahead, would not fit in shared memory.
    staged = Tiling(64, 128, 8, 3, 32, weights="packed", staged=True)
    if device.architecture != 90:  # with mma.sync, the weights take registers too
        return [staged], [replace(staged, stages=2, weights="in place")]
    few = Tiling(128 if _plain(call) else 64, 128, 8, 1)
    quarters = Tiling(128, 256, 8, 4, weights="packed")
    loops = forward_plan(call, Configuration(quarters)).loops
    repeated = [loop.by_quarters for loop in loops if loop.iterations > 1]
    if repeated and all(repeated):
        return [quarters, few], [few]
    return [few, replace(staged, rows=few.rows)], [few]


def _half_backward(call: Call, device: Device, few_rows: bool) -> list[Tiling]:
    # For sm_100, Triton 3.6 fails to compile a segment of two layers that loads ahead.
    narrow_stages = 1 if device.has_tensor_memory else 2
    stages = narrow_stages if device.shared_memory > 2**17 else 1
    if call.streamed:
        return [Tiling(64, 64, 4 if _width(call) <= 64 else 8, stages, programs=2)]
    linears = [each for segment in training_layout(call).segments for each in segment.linears]
    if max(max(each.inputs, each.outputs) for each in linears) > 64:
        return [Tiling(64, 128, 8, stages)]
    # Two programs of 4 warps, or one of 8, use all of a multiprocessor's registers. With mma.sync
    # the weights are in registers too.
    small, large = Tiling(64, 64, 4, narrow_stages, programs=2), Tiling(128, 64, 8, stages)
    roomy = call.segment_layers == 2 and _plain(call) and _cheap(call)
    if device.multiplies_in_registers:
        smallest = replace(small, rows=32)
        return [small, smallest] if roomy and not few_rows else [smallest]
    return [large, small] if roomy else [large]


def _fp32_forward(call: Call, device: Device) -> tuple[list[Tiling], list[Tiling]]:
    width, hopper = _width(call), device.architecture == 90
    if call.streamed:
        return [], [Tiling(64, 32, 4, 1)]
    if width > 64:  # only in inference
        few = Tiling(64, 128, 8, 2, 32, staged=True)
        rows = 128 if _plain(call) and (hopper or width <= 128) else 64
        if device.has_tensor_memory and width > 128:  # 32 rows keep their accumulators out of it
            few, rows = replace(few, rows=32), 32
        stages = 3 if device.shared_memory > 2**17 or width <= 128 else 2
        block_k = 64 if call.tf32 else 32  # the same bytes
        return [Tiling(rows, 128, 8, stages, block_k, weights="packed", staged=True)], [few]
    large = Tiling(128, 64, 8, 3 if hopper or not call.chain.skips else 2, weights="packed")
    # The larger tile reads the weights half as often, and the smaller one has twice the warps.
    many = [large] + [replace(large, rows=256)] * (hopper and _plain(call))
    return many, [Tiling(64, 64, 4)]


def _fp32_backward(call: Call, device: Device, few_rows: bool) -> list[Tiling]:
    hopper, narrow = device.architecture == 90, max(call.chain.sizes) <= 64
    stages = 2 if device.shared_memory > 2**17 and not device.has_tensor_memory else 1
    if call.streamed:
        return [Tiling(64, 32, 4, 1, programs=2)]
    side = 128 if hopper and _plain(call) else 64
    small, large = Tiling(64, 64, 4, stages, programs=2), Tiling(side, side, 8, stages, 32)
    found = [small if hopper and narrow else large]
    if few_rows or device.has_tensor_memory:
        return found
    if not hopper and narrow and _plain(call):
        found.insert(0, small)  # 8 warps spill less, but do each product twice
    if any(stays_in_registers(call, loop) for loop in training_layout(call).loops):
        rows = 128 if hopper else 64
        return [Tiling(rows, 64, rows // 16, rows_outside=True), found[0]]
    return found
