"""The tile configurations on offer for a chain.

They were chosen by their machine code (docs/kernels.md), and no GPU has timed them yet. The
order within each list is a guess, which the race corrects on the user's device.
"""

from dataclasses import dataclass, replace

from fusedmlp.kernels.chain import Call
from fusedmlp.kernels.devices import Device
from fusedmlp.kernels.layout import training_layout
from fusedmlp.kernels.plans import padded


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int  # of the widest tile
    warps: int
    stages: int = 2  # of the pipeline that loads ahead
    block_k: int = 128  # the most that one product sums over
    unroll: int = 1  # forward: of the loop over equal layers
    programs: int = 1  # backward: per multiprocessor

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns} w{self.warps} s{self.stages}"


@dataclass(frozen=True)
class Configuration:
    forward: Tiling
    backward: Tiling | None = None
    split_fp32: bool = False  # three TF32 products stand in for one in fp32

    def __str__(self) -> str:
        backward = f", backward {self.backward}" if self.backward else ""
        return f"{self.forward}{backward}{', tf32x3' * self.split_fp32}"


def candidates(call: Call, device: Device, *, few_rows: bool) -> list[Configuration]:
    """The likeliest winner first. `few_rows` changes the order alone."""
    half = call.dtype.itemsize == 2
    forwards = _half_forward(call, device) if half else _tf32_forward(call)
    found = [Configuration(each, split_fp32=not (half or call.tf32)) for each in forwards]
    if call.training:
        backwards = _half_backward(call, device) if half else [_fp32_backward(call)]
        found = [
            replace(each, backward=backwards[min(place, len(backwards) - 1)])
            for place, each in enumerate(found)
        ]
    if few_rows and _width(call) <= 64:
        found.sort(key=lambda each: each.forward.rows)
    return found + [last_resort(call)] * found[0].split_fp32


def last_resort(call: Call) -> Configuration:
    """It has no wgmma, which is what the reports of wrong results on Hopper have in common."""
    width = _width(call)
    if call.dtype.itemsize == 4 and not call.tf32:
        forward = Tiling(64, 64, 8, block_k=16) if width <= 64 else Tiling(32, width, 8, block_k=16)
        forward = Tiling(32, 32, 8, 1) if call.streamed else forward
        backward = _fp32_backward(call)
    else:
        terms = 64 if call.dtype.itemsize == 2 else 32
        forward = Tiling(32 if width <= 128 else 16, 64, 2, 1, terms)
        backward = Tiling(32 if terms == 64 else 16, 64, 2, 1, terms, programs=4)
    return Configuration(forward, backward if call.training else None)


def _width(call: Call) -> int:
    """Of the widest hidden layer that the forward kernel holds."""
    if call.streamed:
        return padded(max(call.chain.sizes[0], call.chain.sizes[2]))
    return padded(max(call.chain.sizes[1:-1], default=64))


def _half_forward(call: Call, device: Device) -> list[Tiling]:
    width, hopper = _width(call), device.architecture == 90
    if call.streamed:
        return [Tiling(128, 64, 4 if width <= 64 else 8), Tiling(64, 64, 4)]
    if width > 128 and device.architecture == 100:
        return [Tiling(64, 128, 4, 1)]  # 128 rows would not fit in its tensor memory
    if width > 128:
        # A whole layer's weights, loaded ahead, would not fit in shared memory.
        return [Tiling(128, 128, 8, 1), Tiling(128, 64, 8, 1)]
    if width > 64:
        tilings = [Tiling(128, 128, 8), *[Tiling(256, 128, 8)] * hopper]
    else:
        tilings = [Tiling(128, 64, 4), Tiling(64, 64, 4), Tiling(256, 64, 8)]
    # With mma.sync an activation stays in registers only if two layers share a turn of the loop.
    per_turn = 1 if device.architecture in (90, 100) else 2
    ahead = max(2, per_turn) * width * width * call.parameter_dtype.itemsize
    ahead = max(ahead, 2 * min(call.chain.sizes[0], 64) * (256 + width) * call.input_dtype.itemsize)
    stages = 2 if ahead + 2**14 <= device.shared_memory else 1
    return [replace(each, unroll=per_turn, stages=stages) for each in tilings]


def _half_backward(call: Call, device: Device) -> list[Tiling]:
    # For sm_100, Triton 3.6 fails to compile a segment of two layers that loads ahead.
    narrow_stages = 1 if device.architecture == 100 else 2
    stages = narrow_stages if device.shared_memory > 2**17 else 1
    if call.streamed:
        return [Tiling(64, 64, 4 if _width(call) <= 64 else 8, stages, programs=2)]
    steps = [step for segment in training_layout(call).segments for step in segment.linears]
    if max(max(step.inputs, step.outputs) for step in steps) > 64:
        return [Tiling(64, 128, 8, stages)]
    # Two programs of 4 warps, or one of 8, use all of a multiprocessor's registers.
    four_warps = Tiling(64, 64, 4, narrow_stages, programs=2)
    if max(call.chain.sizes) > 32:
        return [four_warps, four_warps, Tiling(128, 64, 8, stages)]
    # With two stages, Triton 3.6 spills on sm_90.
    return [replace(four_warps, stages=3) if narrow_stages > 1 else four_warps]


def _tf32_forward(call: Call) -> list[Tiling]:
    width = _width(call)
    if call.streamed:
        return [Tiling(64, 32, 4, 1)]
    if width > 128:
        return [Tiling(32, 256, 8, block_k=32)]
    if width > 64:
        return [Tiling(64, 128, 4, block_k=32)]
    return [Tiling(128, 64, 8, block_k=64), Tiling(64, 64, 4, block_k=64)]


def _fp32_backward(call: Call) -> Tiling:
    return Tiling(32, 32 if call.streamed else 64, 8, 1, block_k=32, programs=2)
